"""The rows of logits that tokens are picked from, as far as the host and the device each know them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snugllm._step import NO_DRAFT, Ints


class SampleRows(NamedTuple):
    slots: Ints
    least_positions: Ints  # the host's lower bound on `positions`
    positions: Tensor  # of the token that is picked
    earlier_drafts: Tensor  # [rows, drafts]: those that the row takes as generated, then NO_DRAFT

    @staticmethod
    def of(slots: Ints, least_positions: Ints, token_ids: Tensor, positions: Tensor) -> "SampleRows":
        """From what each slot ran, [slots, 1 + drafts], and a bound on the position of its first sample."""
        width = token_ids.shape[1]
        earlier = token_ids[:, None, 1:].expand(-1, width, -1)
        if width > 1:
            later = torch.ones(width, width - 1, dtype=torch.bool, device=token_ids.device).triu()
            earlier = earlier.masked_fill(later, NO_DRAFT)
        least = (least_positions[:, None] + np.arange(width, dtype=np.int32)).ravel()
        return SampleRows(
            slots.repeat(width), least, positions.flatten() + 1, earlier.flatten(0, 1).contiguous()
        )
