"""What the engine asks of a runner, in terms of no tensor framework."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from snugllm._config.lora import LoraLimits
from snugllm._config.media import MediaSpec
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import Share
from snugllm._config.offload import NO_OFFLOAD, Offload
from snugllm._config.speculation import Speculation
from snugllm._kv_cache.layout import CacheLayout
from snugllm._runner.budget import Budget
from snugllm._step import Ints, Step, StepResult, TokenMasks

Backend = Literal["TRITON_ATTN", "TORCH_SDPA", "XLA"]  # XLA is the JAX runner's


@dataclass(frozen=True)
class Placement:
    """How many ranks share the model, and on which hosts."""

    ranks: int = 1
    hosts: int = 1
    host: int = 0  # this one
    address: str = "127.0.0.1"  # of host 0
    port: int = 0
    share_gpu: bool = False  # for testing: a host's ranks all use its first GPU

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.hosts


@dataclass(frozen=True)
class RunnerSetup:
    """Everything that is decided before weights load."""

    spec: ModelSpec  # one rank's heads and widths
    layout: CacheLayout
    weights: Path | None  # a folder of safetensors, or a GGUF file; None makes dummy weights
    device: str  # "cpu", "cuda" or "tpu"
    dtype: str  # "bfloat16", "float16" or "float32"
    backend: Backend
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_memory_bytes: int | None  # None (GPU only) takes what `gpu_memory_utilization` leaves
    gpu_memory_utilization: float = 0.92
    enforce_eager: bool = False
    seed: int = 0
    streamed: bool = False  # the Run:ai Model Streamer reads the weights
    placement: Placement = Placement()
    whole_spec: ModelSpec | None = None  # where there are several ranks
    media: MediaSpec = field(default_factory=MediaSpec)
    speculation: Speculation | None = None
    drafter_weights: Path | None = None
    lora: LoraLimits | None = None
    offload: Offload = NO_OFFLOAD
    host_slabs: int = 0  # in each rank's host tier
    scratch_bytes: int = 2**28  # the most that a kernel unpacks into 16 bits at once
    budget: Budget | None = None  # on a GPU

    @property
    def drafting_requests(self) -> dict[int, int]:
        """Each number of drafts that a step may have, and the most requests that such a step holds."""
        return (
            self.speculation.requests_by_drafts(self.max_num_seqs, self.max_num_batched_tokens)
            if self.speculation
            else {}
        )

    @property
    def trims_stacks(self) -> bool:
        """Of CUDA's threads. Only a small GPU gains much by it, and NCCL is left with the default."""
        return self.device == "cuda" and self.scratch_bytes <= 2**26 and self.placement.ranks == 1

    @property
    def most_drafts(self) -> int:
        return max(self.drafting_requests, default=0)

    @property
    def most_sampled_rows(self) -> int:
        return max([self.max_num_seqs, *(count * (1 + k) for k, count in self.drafting_requests.items())])

    @property
    def graphed_rows(self) -> int:
        """The most rows of logits in a graph. It keeps their memory, so a GPU that is short has fewer."""
        if self.placement.ranks > 1:  # they would exchange logits and tokens inside it, which is untested
            return 0
        logits = 70_000_000 if self.scratch_bytes >= 2**28 else 35_000_000
        return min(self.most_sampled_rows, logits // self.spec.vocab_size)

    def of_rank(self, rank: int) -> "RunnerSetup":
        """Ranks have the same heads, and so the same layout. Their inner widths may differ."""
        return replace(self, spec=Share(self.whole_spec or self.spec, self.placement.ranks, rank).spec)


class Runner(Protocol):
    """Runs steps in the order they are submitted."""

    @property
    def num_slabs(self) -> int:
        """The size of the pool, the null slab included."""

    def submit(self, step: Step) -> Callable[[], StepResult]:
        """Start a step, and return a function that waits for its result. At most two are outstanding."""

    def drafts(self) -> Ints:
        """[requests, drafts] of the last step, which `awaits_masks`. Its forward pass is not waited for."""

    def mask_memory(self, shape: tuple[int, int]) -> NDArray[np.uint8]:
        """For the `bits` of a step's masks, in memory that the runner reads fastest."""

    def sample(self, masks: TokenMasks) -> None:
        """Complete the last step, which `awaits_masks`. This comes before its wait and the next `submit`."""

    def close(self) -> None:
        """Free the device's memory."""
