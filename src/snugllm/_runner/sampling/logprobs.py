"""Logprobs of the model's own distribution: capped, but before any bias, penalty or temperature."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.interface import USUAL_TOP_K, Ops
from snugllm._ops.ranking import best
from snugllm._ops.reference.adjust import capped
from snugllm._ops.transfer import download
from snugllm._runner.sampling.logits import row_slices
from snugllm._step import Ints, Logprobs


class LogprobsReport:
    """Filled a few rows at a time, and collected once the device has caught up. Other rows stay zero."""

    def __init__(self, rows: int, top: int, cap: float | None, ops: Ops) -> None:
        self._rows, self._top, self._cap, self._ops = rows, top, cap, ops
        self._parts: list[tuple[Ints | slice, Tensor, Tensor, Tensor]] = []

    def slices(self, rows: int, vocab_size: int) -> Iterator[slice]:
        """The runs of rows to add at a time. A long list takes a sort, and its memory."""
        return row_slices(rows, vocab_size, bytes_per_logit=4 if self._top <= USUAL_TOP_K else 32)

    def add(self, rows: Ints | slice, logits: Tensor, token_ids: Tensor) -> None:
        """Score one token for each row of raw logits."""
        ids = token_ids[:, None].long()
        ranks, normalizers = self._ops.rank(logits, self._cap, ids[:, 0])
        if self._top:
            leaders = best(logits, self._top, self._ops).ids
            ids = torch.cat([ids, leaders.clamp(max=logits.shape[1] - 1)], dim=1)
        values = capped(logits.gather(1, ids), self._cap).sub_(normalizers[:, None])
        self._parts.append((rows, download(ids), download(values), download(ranks)))

    def collect(self) -> Logprobs:
        shape = self._rows, 1 + self._top
        report = Logprobs(
            np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(self._rows, np.int32)
        )
        for rows, ids, values, ranks in self._parts:
            report.token_ids[rows], report.values[rows] = ids.numpy(), values.numpy()
            report.ranks[rows] = ranks.numpy()
        return report
