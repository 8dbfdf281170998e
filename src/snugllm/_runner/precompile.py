"""Compiles every kernel at start-up, so that no request waits for one."""

from collections.abc import Iterator
from dataclasses import replace

from snugllm._models.load import Model
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.gpu.launch import precompiling
from snugllm._ops.interface import Ops, SamplingTensors
from snugllm._ops.layer_cache import LayerCache
from snugllm._runner.forward import MAX_DECODE_CHUNK, Forward, empty_step
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.sampling.draws import draw_ranked

_MOST_LOGITS = 256  # rows: no kernel has a variant for more


def compile_kernels(
    ops: Ops, model: Model, forward: Forward, caches: tuple[LayerCache, ...], setup: RunnerSetup
) -> None:
    with precompiling():
        for batch in _batches_of_every_kind(forward, caches, setup):
            if batch.query_len > 1:
                forward.draft(batch)
            logits = model.logits(forward.run(batch)[:_MOST_LOGITS])
        ops.uniforms(batch.slots.long(), batch.positions)
        sampling = SamplingTensors(*logits.new_ones((len(SamplingTensors._fields), len(logits), 1)).double())
        for sampled in logits, logits.float():
            draw_ranked(sampled, None, sampling, 1, ops)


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
    """And 48, which has a variant of its own: eight requests and their drafts fill most of it."""
    return {min(rows, most) for rows in (48, *(2**power for power in range(most.bit_length() + 1)))}
