"""Compiles every kernel at start-up, so that no request waits for one."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from snugllm._models.load import Model
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.gpu.launch import precompiling
from snugllm._ops.interface import Ops
from snugllm._ops.layer_cache import LayerCache
from snugllm._runner.forward import MAX_DECODE_CHUNK, Forward, empty_step
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.sampling.sampler import Sampler

_MOST_LOGITS = 256  # rows: no kernel has a variant for more


def compile_kernels(
    model: Model, forward: Forward, sampler: Sampler, caches: tuple[LayerCache, ...], setup: RunnerSetup
) -> None:
    hidden = torch.zeros(1, setup.spec.hidden_size, dtype=getattr(torch, setup.dtype), device=setup.device)
    with precompiling():  # the slowest kernels go first, so that none is left compiling alone
        sample_once(sampler, model.logits(hidden))
        _hand_over_in_every_way(model.ops, setup)
        for batch in _batches_of_every_kind(forward, caches, setup):
            if batch.query_len > 1:
                forward.draft(batch)
            model.logits(forward.run(batch)[:_MOST_LOGITS])


def sample_once(sampler: Sampler, logits: Tensor) -> None:
    """One variant of each kernel serves all settings."""
    slots, cells = logits.new_zeros(1, dtype=torch.int64), logits.new_zeros((1, 1), dtype=torch.int32)
    sampler.sample(logits, slots, cells, cells)
    sampler.record(slots, cells)
    list(sampler.score(logits, slots, cells, 0))


def _hand_over_in_every_way(ops: Ops, setup: RunnerSetup) -> None:
    latest = torch.zeros(2, 1, 1 + setup.most_drafts, dtype=torch.int32, device=setup.device)
    slots, sampled = latest.new_zeros(1, dtype=torch.int64), latest[0]
    ops.accept(latest, slots, sampled, None)
    if setup.speculation and setup.speculation.synthetic_rates:
        ops.accept(latest, slots, sampled, sampled[:, 1:] > 0)


def _batches_of_every_kind(
    forward: Forward, caches: tuple[LayerCache, ...], setup: RunnerSetup
) -> Iterator[InputBatch]:
    """A kernel's variant follows the number of rows, and serves at least a doubling of it."""
    spare_slot, most = setup.max_num_seqs, setup.max_num_batched_tokens
    for drafts, most_requests in setup.drafting_requests.items():
        for requests in _doublings(most_requests):
            yield forward.load(empty_step(drafts), caches, padded_to=requests * (1 + drafts))
    decoding = min(setup.max_num_seqs * MAX_DECODE_CHUNK, most)
    for rows in sorted({decoding, *_doublings(most)}, reverse=True):
        batch = forward.load(empty_step(), caches, padded_to=rows)
        if rows <= decoding:
            yield batch
        if rows > MAX_DECODE_CHUNK:
            chunked = replace(batch, chunks=(Chunk(spare_slot, 0, 0, 1),))
            yield replace(chunked, logit_rows=batch.slots.new_zeros(min(rows, setup.max_num_seqs)))
            if setup.spec.shares_kv:  # only a scored prompt takes all its rows through them
                yield chunked


def _doublings(most: int) -> set[int]:
    """And two sizes between, for which the products have variants of their own."""
    return {min(rows, most) for rows in (48, 96, *(2**power for power in range(most.bit_length() + 1)))}
