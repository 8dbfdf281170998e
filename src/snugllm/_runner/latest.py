"""The true lengths, which live on the device so that one step can follow another without the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.transfer import upload
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Arrival


class LatestTokens:
    """Each slot's last token and the drafts after it, with their positions: the rows that it samples from."""

    def __init__(self, setup: RunnerSetup) -> None:
        shape = 2, setup.max_num_seqs + 1, 1 + setup.most_drafts
        self._cells = torch.zeros(shape, dtype=torch.int32, device=setup.device)
        self.token_ids, self.positions = self._cells

    def admit(self, arrivals: Sequence[Arrival]) -> None:
        device, width = self._cells.device, self._cells.shape[2]
        slots, *last = np.array([(a.slot, a.token_ids[-1], len(a.token_ids) - 1) for a in arrivals]).T
        cells = np.array(last, np.int32)[:, :, None].repeat(width, axis=2)
        cells[1] += np.arange(width, dtype=np.int32)
        self._cells[:, upload(slots.copy(), device)] = upload(cells, device)

    def read(self, slots: Tensor, width: int) -> Tensor:
        """[2, slots, width]: the token ids, then the positions."""
        return self._cells[:, :, :width].index_select(1, slots)

    def set_drafts(self, slots: Tensor, drafts: Tensor) -> None:
        self.token_ids[slots, 1 : 1 + drafts.shape[1]] = drafts

    def advance(self, slots: Tensor, last_ids: Tensor, counts: Tensor) -> None:
        """Each slot has gained `counts` tokens, which end with `last_ids`."""
        self.token_ids[slots, 0] = last_ids
        self.positions.index_add_(0, slots, counts[:, None].expand(-1, self.positions.shape[1]))
