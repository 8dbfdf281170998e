"""Capping and ranking rows of logits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugllm._ops.interface import MAX_SHORTLIST

_BLOCK = 64

RowMaxima = Callable[[Tensor], Tensor]  # see `Ops.row_maxima`
TORCH_MAXIMA: RowMaxima = partial(torch.amax, dim=-1)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """A float32 copy of the logits, squeezed into (-cap, cap) where the model asks for that."""
    logits = logits.to(torch.float32, copy=True)
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def in_blocks(rows: Tensor, size: int, filler: float) -> Tensor:
    """[rows, vocabulary] as [rows, blocks, size]."""
    if missing := -rows.shape[1] % size:
        rows = pad(rows, (0, missing), value=filler)
    return torch.unflatten(rows, 1, (-1, size))


def best(logits: Tensor, count: int, row_maxima: RowMaxima = TORCH_MAXIMA) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` largest logits of each row, their ids, and each row's maximum, which shows any NaN.

    Among equals the lower id comes first, so a short list is always the start of a longer one. The largest
    logits lie in the blocks with the largest maxima: one pass finds those, and only they are sorted.
    """
    if count > MAX_SHORTLIST or count * _BLOCK >= logits.shape[1]:
        values, ids = logits.sort(descending=True, stable=True)
        return values[:, :count], ids[:, :count], logits.amax(-1)

    blocks = in_blocks(logits, _BLOCK, -torch.inf)
    maxima = row_maxima(blocks)
    chosen = maxima.argsort(descending=True, stable=True)[:, :count].sort().values
    candidates = blocks.gather(1, chosen[:, :, None].expand(-1, -1, _BLOCK)).flatten(1)
    values, places = candidates.sort(descending=True, stable=True)
    places = places[:, :count]
    return (
        values[:, :count],
        (places % _BLOCK).add_(chosen.gather(1, places // _BLOCK), alpha=_BLOCK),
        maxima.amax(-1),
    )
