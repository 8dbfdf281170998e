"""Compiles every kernel at start-up, so that no request waits for one."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from snugllm._models.load import Model
from snugllm._ops.batch import Chunk
from snugllm._ops.gpu.launch import precompiling
from snugllm._ops.interface import Ops, SamplingTensors
from snugllm._ops.layer_cache import LayerCache
from snugllm._runner.forward import Forward
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.rows import MAX_DECODE_CHUNK, Rows
from snugllm._runner.sampling.draws import draw_ranked
from snugllm._step import Ints

_MOST_LOGITS = 256  # rows: no kernel has a variant for more


def compile_kernels(
    ops: Ops, model: Model, forward: Forward, caches: tuple[LayerCache, ...], setup: RunnerSetup
) -> None:
    with precompiling():
        for rows, wanted in passes_of_every_kind(setup):
            forward.load(rows)
            logits = model.logits(forward.run(rows, caches, wanted)[:_MOST_LOGITS])
        knobs = SamplingTensors(*logits.new_ones((len(SamplingTensors._fields), len(logits), 1)).double())
        for sampled in logits, logits.float():
            draw_ranked(sampled, None, knobs, 1, ops)


def passes_of_every_kind(setup: RunnerSetup) -> Iterator[tuple[Rows, Ints | None]]:
    """A kernel's variant follows the number of rows, and serves at least a doubling of it."""
    spare_slot, most = setup.max_num_seqs, setup.max_num_batched_tokens
    decoding = min(setup.max_num_seqs * MAX_DECODE_CHUNK, most)
    for count in sorted({decoding, *(min(2**power, most) for power in range(most.bit_length() + 1))}):
        rows = Rows.padding(count, spare_slot)
        if count <= decoding:
            yield rows, None
        if count > MAX_DECODE_CHUNK:
            chunked = replace(rows, chunks=(Chunk(spare_slot, 0, 0, 1),))
            yield chunked, np.zeros(min(count, setup.max_num_seqs), np.int32)
            if setup.spec.shares_kv:  # only a scored prompt takes all its rows through them
                yield chunked, None
