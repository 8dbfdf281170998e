"""The best logits of each row, whatever the vocabulary's size."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugllm._ops.interface import USUAL_TOP_K, Ops, TopK

_BLOCK = 64


def argmax(logits: Tensor, ops: Ops) -> Tensor:
    return ops.argmax(_in_blocks(logits))


def best(logits: Tensor, count: int, ops: Ops) -> TopK:
    """The `count` largest logits of each row. Only a long list takes a full sort."""
    if count > USUAL_TOP_K or count * _BLOCK >= logits.shape[1]:
        values, ids = logits.sort(descending=True, stable=True)
        return TopK(values[:, :count], ids[:, :count], logits.amax(-1))
    return ops.top_k(_in_blocks(logits), count)


def _in_blocks(logits: Tensor) -> Tensor:
    if missing := -logits.shape[1] % _BLOCK:
        logits = pad(logits, (0, missing), value=-torch.inf)
    return torch.unflatten(logits, 1, (-1, _BLOCK)).contiguous()
