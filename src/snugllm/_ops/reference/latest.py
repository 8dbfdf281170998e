"""Hands tokens from one step to the next on the device. `Ops.resolve` describes the table `latest`."""

import torch
from torch import Tensor

from snugllm._step import LAST_SAMPLED, NO_DRAFT, REJECTED


def resolve(latest: Tensor, inputs: Tensor, width: int, out: Tensor) -> None:
    rows, stride = inputs.shape[1], inputs.shape[1] // out.shape[1]
    places = torch.arange(0, rows, stride, device=inputs.device) % width
    out.copy_(inputs[:, ::stride])
    out[:2] = torch.where(out[0] == LAST_SAMPLED, latest[:, out[2], places].clamp_(min=0), out[:2])


def accept(
    latest: Tensor, slots: Tensor, sampled: Tensor, verdicts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    runs, width = sampled.shape
    fed = latest[0, slots, :width]
    if verdicts is None:
        right = sampled[:, :-1] == fed[:, 1:]
    else:
        right = verdicts & (fed[:, 1:] >= 0)
        sampled = torch.cat([torch.where(right, fed[:, 1:], sampled[:, :-1]), sampled[:, -1:]], dim=1)
    counts = right.cumprod(1).sum(1, dtype=torch.int32) + 1
    kept = torch.arange(width, device=slots.device) < counts[:, None]
    last_rows = torch.arange(-1, runs * width - 1, width, device=slots.device) + counts
    latest[0, slots, 0] = sampled.flatten()[last_rows]
    latest[1].index_add_(0, slots, counts[:, None].expand(-1, latest.shape[2]))
    return torch.where(kept, sampled, fed.clamp(NO_DRAFT, REJECTED)), counts, last_rows
