"""Measures how much of a GPU is left for the cache, by running the heaviest step that the limits allow."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from snugllm._kv_cache.capacity import format_bytes
from snugllm._ops.interface import MAX_TOP_K
from snugllm._runner.media import MediaRows
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Arrival, PromptScoring, Sampling, Step

logger = logging.getLogger(__name__)

_TOP_LOGPROBS = 20
_MARGIN = 2**28  # for fragmentation, and for library kernels that load on first use
_GATHERED_BYTES = 12  # the reference attention holds about three float32 copies of a context
_MOST_OUTSIDE_TORCH = 2**31  # graphs, kernels and libraries take less. Anything more is another process's


class Reading(NamedTuple):
    """The GPU's free bytes, and those that this process's tensors hold."""

    free: int
    in_torch: int

    @staticmethod
    def now() -> "Reading":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return Reading(torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved())

    def taken_since(self, start: "Reading") -> int:
        """Our tensors, and a bounded share of the rest, which other processes may have changed meanwhile."""
        in_torch = max(self.in_torch - start.in_torch, 0)
        return in_torch + min(max(start.free - self.free - in_torch, 0), _MOST_OUTSIDE_TORCH)


def measure_cache_bytes(
    setup: RunnerSetup, start: Reading, run: Callable[[Step], object], media: MediaRows | None
) -> int:
    """Call this with everything but the cache in place. `gpu_memory_utilization` limits this engine alone."""
    torch.cuda.reset_peak_memory_stats()
    for step in heaviest_steps(setup):
        run(step)
    if media:
        media.encode_largest()  # a tower is done before its step's pass begins, so their peaks do not add
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() + _MARGIN
    transient += media.most_bytes if media else 0
    if setup.backend == "TORCH_SDPA":
        widest = max(2 * layer.kv_heads * layer.head_dim for layer in setup.spec.layers)
        transient += setup.max_model_len * widest * _GATHERED_BYTES
    now, total = Reading.now(), torch.cuda.mem_get_info()[1]
    free, resident = now.free, now.taken_since(start)
    allowed = int(total * setup.gpu_memory_utilization) - resident
    logger.info(
        "Weights and graphs take %s of the GPU's %s, and the heaviest step needs %s more.",
        *map(format_bytes, (resident, total, transient)),
    )
    if free < allowed:
        logger.warning(
            "Only %s of the GPU was free, less than gpu_memory_utilization asks for. "
            "The cache takes what is left.",
            format_bytes(free + resident),
        )
    return min(allowed, free) - transient


def heaviest_steps(setup: RunnerSetup) -> list[Step]:
    """A full batch for each way to sample, and the longest chunk alone.

    Sampling begins once the pass is over, so their peaks do not add. One batch with a full pass is enough.
    """
    tokens = setup.max_num_batched_tokens
    slots = min(setup.max_num_seqs, tokens)
    top_k = Sampling(temperature=1, top_k=MAX_TOP_K, top_p=0.9)
    adjusted = Sampling(temperature=1, top_p=0.9, presence_penalty=1, logprobs=_TOP_LOGPROBS)
    return [
        _step(setup, slots, slots, top_k),
        _step(setup, slots, tokens, adjusted),
        _step(setup, 1, tokens, Sampling()),
        *(
            replace(_step(setup, requests, requests, sampling), drafts=drafts, scorings=())
            for drafts, requests in setup.drafting_requests.items()
            for sampling in (top_k, adjusted)
        ),
    ]


def _step(setup: RunnerSetup, slots: int, tokens: int, sampling: Sampling) -> Step:
    """As many of the tokens as these slots can take, with the longest prompt scored."""
    spare_tokens = tokens - slots
    longest = max(setup.max_model_len - 1, 1)
    counts = 1 + (spare_tokens - np.arange(slots)[::-1] * (longest - 1)).clip(0, longest - 1)
    token_ids = np.arange(counts.sum(), dtype=np.int32) % setup.spec.vocab_size
    return Step(
        slots=np.arange(slots, dtype=np.int32),
        starts=np.zeros(slots, np.int32),
        counts=counts.astype(np.int32),
        samples=np.ones(slots, np.bool_),
        token_ids=token_ids,
        arrivals=tuple(Arrival(slot, sampling, token_ids[:1], 1) for slot in range(slots)),
        scorings=(PromptScoring(slots - 1, token_ids[: counts[-1]], _TOP_LOGPROBS),),
    )
