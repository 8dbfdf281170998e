"""Slicing and ranking rows of logits."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugllm._ops.interface import USUAL_TOP_K, Ops, TopK

_BLOCK = 64
_SLICE_BYTES = 2**27


def row_slices(rows: int, vocab_size: int, bytes_per_logit: int = 16) -> Iterator[slice]:
    """Runs of rows that are short enough to keep temporaries small."""
    size = max(_SLICE_BYTES // (vocab_size * bytes_per_logit), 1)
    return (slice(first, min(first + size, rows)) for first in range(0, rows, size))


def in_blocks(rows: Tensor, size: int, filler: float) -> Tensor:
    """[rows, vocabulary] as [rows, blocks, size]."""
    if missing := -rows.shape[1] % size:
        rows = pad(rows, (0, missing), value=filler)
    return torch.unflatten(rows, 1, (-1, size))


def best(logits: Tensor, count: int, ops: Ops) -> TopK:
    """The `count` largest logits of each row. Only a long list takes a full sort."""
    if count > USUAL_TOP_K or count * _BLOCK >= logits.shape[1]:
        values, ids = logits.sort(descending=True, stable=True)
        return TopK(values[:, :count], ids[:, :count], logits.amax(-1))
    return ops.top_k(in_blocks(logits, _BLOCK, -torch.inf).contiguous(), count)
