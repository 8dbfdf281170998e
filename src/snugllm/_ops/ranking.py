"""The best logit of each row, whatever the vocabulary's size."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugllm._ops.interface import Ops
from snugllm._ops.sampling import BLOCK


def argmax(logits: Tensor, ops: Ops) -> Tensor:
    if missing := -logits.shape[1] % BLOCK:
        logits = pad(logits, (0, missing), value=-torch.inf)
    return ops.argmax(torch.unflatten(logits, 1, (-1, BLOCK)).contiguous())
