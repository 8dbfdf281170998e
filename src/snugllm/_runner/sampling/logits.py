"""Capping and ranking rows of logits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugllm._ops.interface import MAX_TOP_K, Ops, TopK

_BLOCK = 64


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """A float32 copy of the logits, squeezed into (-cap, cap) where the model asks for that."""
    logits = logits.to(torch.float32, copy=True)
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def in_blocks(rows: Tensor, size: int, filler: float) -> Tensor:
    """[rows, vocabulary] as [rows, blocks, size]."""
    if missing := -rows.shape[1] % size:
        rows = pad(rows, (0, missing), value=filler)
    return torch.unflatten(rows, 1, (-1, size))


def best(logits: Tensor, count: int, ops: Ops) -> TopK:
    """The `count` largest logits of each row. Only a long list takes a full sort."""
    if count > MAX_TOP_K or count * _BLOCK >= logits.shape[1]:
        values, ids = logits.sort(descending=True, stable=True)
        return TopK(values[:, :count], ids[:, :count], logits.amax(-1))
    return ops.top_k(in_blocks(logits, _BLOCK, -torch.inf).contiguous(), count)
