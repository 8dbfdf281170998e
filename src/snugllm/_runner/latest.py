"""The true lengths, which live on the device so that one step can follow another without the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.interface import Ops
from snugllm._ops.transfer import upload
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Arrival


class LatestTokens:
    """Each slot's last token and the drafts after it, with their positions: the rows that it samples from."""

    def __init__(self, ops: Ops, setup: RunnerSetup) -> None:
        self._ops = ops
        shape = 2, setup.max_num_seqs + 1, 1 + setup.most_drafts
        self._cells = torch.zeros(shape, dtype=torch.int32, device=setup.device)
        self.token_ids, self.positions = self._cells

    def admit(self, arrivals: Sequence[Arrival]) -> None:
        device, width = self._cells.device, self._cells.shape[2]
        slots, *last = np.array([(a.slot, a.token_ids[-1], len(a.token_ids) - 1) for a in arrivals]).T
        cells = np.array(last, np.int32)[:, :, None].repeat(width, axis=2)
        cells[1] += np.arange(width, dtype=np.int32)
        self._cells[:, upload(slots.copy(), device)] = upload(cells, device)

    def set_drafts(self, slots: Tensor, drafts: Tensor) -> None:
        self.token_ids[slots, 1 : 1 + drafts.shape[1]] = drafts

    def resolve(self, inputs: Tensor, width: int, out: Tensor) -> None:
        self._ops.resolve(self._cells, inputs, width, out)

    def accept(
        self, slots: Tensor, sampled: Tensor, verdicts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._ops.accept(self._cells, slots, sampled, verdicts)
