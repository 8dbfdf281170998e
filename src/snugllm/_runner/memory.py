"""Checks a GPU's budget against the heaviest step that the limits allow, before the cache takes the rest."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from snugllm._kv_cache.capacity import format_bytes
from snugllm._runner.accounting import TRIMMED_STACK_BYTES, gathered_bytes
from snugllm._runner.budget import MARGIN_BYTES
from snugllm._runner.device import free_gpu_bytes
from snugllm._runner.media import MediaRows
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Arrival, PromptScoring, Sampling, Step

logger = logging.getLogger(__name__)

_TOP_LOGPROBS = 20


def _reserved_bytes() -> int:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def prepare_gpu(setup: RunnerSetup) -> int:
    """Call this before anything is loaded. Returns what this process's tensors held until now."""
    if setup.trims_stacks:
        _trim_stacks()
    before = _reserved_bytes()
    # cuBLAS takes its lasting workspace now. Cut from a large free block later, it would trap the rest.
    square = torch.ones(8, 8, dtype=getattr(torch, setup.dtype), device=setup.device)
    torch.mm(square, square)
    return before


def _trim_stacks() -> None:
    """CUDA sets aside 1 KiB of stack for every thread that could be resident. Ours need a tenth of it.

    From a limit of 0, the driver raises it to what a kernel needs when that is first launched.
    """
    from cuda.bindings import driver

    torch.cuda.synchronize()
    driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, 0)


def _stack_bytes() -> int:
    from cuda.bindings import driver

    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    threads = gpu.multi_processor_count * gpu.max_threads_per_multi_processor
    return int(threads * driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)[1])


def reserve_activations(setup: RunnerSetup) -> None:
    """Leave one free block in torch's allocator, from which every step cuts its tensors.

    Left to itself, it would keep a block of each size that any step has used.
    """
    if setup.budget and setup.kv_cache_memory_bytes is None:
        torch.cuda.empty_cache()
        torch.empty(setup.budget.activations - MARGIN_BYTES // 2, dtype=torch.uint8, device=setup.device)


def measure_cache_bytes(
    setup: RunnerSetup, reserved_before: int, run: Callable[[Step], object], media: MediaRows | None
) -> int:
    """The budget's cache, unless less is left. Call this with everything else in place.

    `gpu_memory_utilization` limits this engine alone, whatever other processes do meanwhile.
    """
    budget = setup.budget
    assert budget is not None
    torch.cuda.reset_peak_memory_stats()
    for step in heaviest_steps(setup):
        run(step)
    if media:
        media.encode_largest()
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() + MARGIN_BYTES
    transient += gathered_bytes(setup) + (media.most_bytes if media else 0)
    resident = _reserved_bytes() - reserved_before
    if setup.trims_stacks:
        resident += max(_stack_bytes() - TRIMMED_STACK_BYTES, 0)
    free = free_gpu_bytes() - max(transient, budget.activations)  # `reserve_activations` takes the latter
    left = min(budget.usable - budget.cuda - resident - transient, free)
    logger.debug("Measured: %d bytes resident, %d more at the peak, %d left.", resident, transient, left)
    if left < budget.cache:
        logger.info(
            "The GPU has %s left for the cache, where %s was planned.",
            *map(format_bytes, (max(left, 0), budget.cache)),
        )
    return min(left, budget.cache)


def heaviest_steps(setup: RunnerSetup) -> list[Step]:
    """A full batch, the longest chunk alone, and the most rows of each number of drafts."""
    tokens = setup.max_num_batched_tokens
    slots = min(setup.max_num_seqs, tokens)
    adjusted = Sampling(
        temperature=1, top_p=0.9, presence_penalty=1, logit_bias={0: 1}, logprobs=_TOP_LOGPROBS
    )
    return [
        _step(setup, slots, tokens, adjusted),
        _step(setup, 1, tokens, Sampling()),
        *(
            replace(_step(setup, requests, requests, adjusted), drafts=drafts, scorings=())
            for drafts, requests in setup.drafting_requests.items()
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
