"""The best token under an int8 head, from rough logits and a few rows' low bits. See `Ops.refined_argmax`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugllm._ops.interface import SHORTLIST


def refined_argmax(rough: Tensor, x: Tensor, low_bits: Tensor, steps: Tensor) -> Tensor:
    groups = min(SHORTLIST, len(steps))
    whole = pad(rough, (0, -len(steps) % groups), value=-torch.inf)
    peaks, members = whole.view(len(rough), -1, groups).max(1)
    ids = members * groups + torch.arange(groups, device=rough.device)
    bits = low_bits[ids]
    rest = torch.cat([bits & 15, bits >> 4], dim=2).float() @ x.float()[:, :, None]
    return ids.gather(1, (peaks + rest[:, :, 0] * steps[ids] / 16).argmax(1, keepdim=True))[:, 0].int()
