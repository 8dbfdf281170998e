"""What the engine asks of a runner, in terms of no tensor framework."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from snugllm._cache.layout import CacheLayout
from snugllm._spec.model import ModelSpec
from snugllm._step import Step, StepResult, TokenMasks

Backend = Literal["TRITON_ATTN", "TORCH_SDPA"]


@dataclass(frozen=True)
class RunnerSetup:
    """Everything that is decided before weights load."""

    spec: ModelSpec
    layout: CacheLayout
    weights: Path | None  # a local folder of safetensors; None makes dummy weights
    device: str  # "cpu" or "cuda"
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


class Runner(Protocol):
    """Runs steps in the order they are submitted."""

    @property
    def num_slabs(self) -> int:
        """The size of the pool, the null slab included."""

    def submit(self, step: Step) -> Callable[[], StepResult]:
        """Start a step, and return a function that waits for its result. At most two are outstanding."""

    def sample(self, masks: TokenMasks) -> None:
        """Complete the last step, which `awaits_masks`. This comes before its wait and the next `submit`."""

    def close(self) -> None:
        """Free the device's memory."""
