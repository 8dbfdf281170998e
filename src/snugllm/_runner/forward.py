"""Runs the model from inputs at fixed device addresses, which is what lets a CUDA graph replay it."""

import numpy as np
import torch
from torch import Tensor

from snugllm._models.load import Model
from snugllm._ops.batch import InputBatch
from snugllm._ops.layer_cache import LayerCache
from snugllm._ops.transfer import upload, upload_into
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.rows import Rows
from snugllm._step import LAST_SAMPLED, Ints


class Forward:
    """`load` moves rows to the device, and `run` is device work alone.

    The inputs' addresses depend only on the row count. So `run` may be captured for some number of decode
    rows, and replayed after any `load` that pads to that number.
    """

    def __init__(self, model: Model, setup: RunnerSetup) -> None:
        self._model = model
        self._spare_slot = setup.max_num_seqs
        capacity = _aligned(max(setup.max_num_batched_tokens, setup.max_num_seqs))
        self._inputs = torch.zeros(3 * capacity, dtype=torch.int32, device=setup.device)
        self.last_sampled = torch.zeros(setup.max_num_seqs + 1, dtype=torch.int32, device=setup.device)

    def load(self, rows: Rows, padded_to: int | None = None) -> None:
        """Copy the rows in one transfer. Padding rows sit at position 0 of the spare slot."""
        packed = _pack(rows.token_ids, rows.slots, rows.positions, padded_to or len(rows))
        packed[1, len(rows) :] = self._spare_slot
        upload_into(self._inputs[: packed.size], packed.ravel())

    def run(self, rows: Rows, caches: tuple[LayerCache, ...], wanted: Ints | None = None) -> Tensor:
        """The final hidden states of the loaded rows, or of the `wanted` ones alone."""
        count = len(rows)
        token_ids, slots, positions = self._inputs[: 3 * _aligned(count)].view(3, -1)[:, :count]
        token_ids = torch.where(
            token_ids == LAST_SAMPLED, self.last_sampled.index_select(0, slots), token_ids
        )
        logit_rows = None if wanted is None else upload(wanted, self._inputs.device)
        batch = InputBatch(token_ids, slots, positions, caches, rows.chunks, 1, logit_rows, rows.features)
        return self._model.forward(batch)


def _aligned(count: int) -> int:
    """Arrays start on 16-byte borders, or Triton would compile its kernels again for the others."""
    return max(-(-count // 4) * 4, 4)


def _pack(first: Ints, second: Ints, third: Ints, length: int) -> Ints:
    packed = np.zeros((3, _aligned(length)), np.int32)
    packed[:, : len(first)] = first, second, third
    return packed
