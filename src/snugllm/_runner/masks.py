"""Brings a step's masks to the place on the device where the sampler reads them."""

import numpy as np
import torch

from snugllm._ops.sampling import BLOCK, MaskTable
from snugllm._ops.transfer import upload_into
from snugllm._step import TokenMasks

_MOST_END_IDS = 255


class DeviceMasks:
    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self.table = MaskTable(
            torch.zeros(rows, -(-vocab_size // BLOCK) * BLOCK // 8, dtype=torch.uint8, device=device),
            torch.full((rows, 2), -1, dtype=torch.int32, device=device),
            torch.full((_MOST_END_IDS + 1,), -1, dtype=torch.int32, device=device),
        )
        self._is_clear = True
        self._end_ids: set[int] = set()

    def load(self, masks: TokenMasks | None) -> None:
        """They hold for every draw until the next call."""
        if masks is not None and len(masks.rows):
            places, ends, closers = masks.eos_redirects.T
            rows = np.full(self.table.rows.shape, -1, np.int32)
            rows[masks.rows, 0], rows[masks.rows[places], 1] = np.arange(len(masks.rows)), closers
            bits = masks.bits[:, : self.table.bits.shape[1]]
            upload_into(self.table.bits[: len(bits), : bits.shape[1]], bits)
            upload_into(self.table.rows, rows)
            if len(ends) and (end_ids := set(ends.tolist())) != self._end_ids:
                upload_into(self.table.end_ids[: len(end_ids) + 1], np.array([*end_ids, -1], np.int32))
                self._end_ids = end_ids
            self._is_clear = False
        elif not self._is_clear:
            self.table.rows.fill_(-1)
            self._is_clear = True
