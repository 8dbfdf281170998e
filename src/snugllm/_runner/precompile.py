"""Compiles every kernel at start-up, so that no request waits for one."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from snugllm._models.load import Model
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.gpu.launch import precompiling
from snugllm._ops.interface import USUAL_TOP_K, FullRows, Ops, SamplingTensors
from snugllm._ops.layer_cache import LayerCache
from snugllm._ops.ranking import argmax, best
from snugllm._runner.forward import MAX_DECODE_CHUNK, Forward, empty_step
from snugllm._runner.protocol import RunnerSetup

_MOST_LOGITS = 256  # rows: no kernel has a variant for more


def compile_kernels(
    ops: Ops, model: Model, forward: Forward, caches: tuple[LayerCache, ...], setup: RunnerSetup
) -> None:
    with precompiling():
        for batch in _batches_of_every_kind(forward, caches, setup):
            if batch.query_len > 1:
                forward.draft(batch)
            logits = model.logits(forward.run(batch)[:_MOST_LOGITS])
        _sample_in_every_way(ops, logits[:1], setup.spec.logit_cap)


def _sample_in_every_way(ops: Ops, logits: Tensor, cap: float | None) -> None:
    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return logits.new_zeros((1, *shape), dtype=dtype)

    positions, token_ids = zeros(torch.int32), zeros(torch.int64)
    values, ids, _ = best(logits, USUAL_TOP_K, ops)
    ops.draw(values.float(), ids, SamplingTensors._make([ops.uniforms(token_ids, positions)[:, None]] * 5))
    argmax(logits, ops)
    ops.rank(logits, cap, token_ids)
    tables, tallies = (zeros(torch.int64, 6), zeros(torch.float32, 7)), zeros(torch.int16, 1)
    masks = zeros(torch.uint8, 1), zeros(torch.int32, 3)
    ops.sample(logits, cap, FullRows(*tables, positions, zeros(torch.int32, 1), tallies, None, *masks))


def _batches_of_every_kind(
    forward: Forward, caches: tuple[LayerCache, ...], setup: RunnerSetup
) -> Iterator[InputBatch]:
    """A kernel's variant follows the number of rows, and serves at least a doubling of it."""
    spare_slot, most = setup.max_num_seqs, setup.max_num_batched_tokens
    for drafts, most_requests in setup.drafting_requests.items():
        for requests in _doublings(most_requests):
            yield forward.load(empty_step(drafts), caches, padded_to=requests * (1 + drafts))
    decoding = min(setup.max_num_seqs * MAX_DECODE_CHUNK, most)
    for rows in sorted({decoding, *_doublings(most)}):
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
