"""Applies the masks that grammars give."""

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.transfer import upload
from snugllm._step import Ints, TokenMasks

UNMASKED = -1
_LOWEST_ALLOWED = -1e30


def mask_of_each_row(masks: TokenMasks | None, rows: int) -> Ints:
    """An index into the masks' `bits`, or UNMASKED."""
    indices = np.full(rows, UNMASKED, np.int32)
    if masks is not None:
        indices[masks.rows] = np.arange(len(masks.rows))
    return indices


def apply_masks(logits: Tensor, masks: TokenMasks | None, indices: Ints) -> Tensor:
    """Ban what each row's mask does not allow, in float32 logits. They may be changed in place."""
    if masks is None or not (masked := indices != UNMASKED).any():
        return logits
    device, vocab_size = logits.device, logits.shape[1]
    rows, which = np.nonzero(indices[:, None] == masks.eos_redirects[:, 0])
    if len(rows):
        ends, closers = upload(rows * vocab_size + masks.eos_redirects[which, 1:].T.copy(), device)
        logits.view(-1).scatter_reduce_(0, closers, logits.view(-1)[ends], "amax")
    bits = masks.bits[indices]
    bits[~masked] = 0xFF
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=device)
    banned = (upload(bits, device)[:, :, None] & bit_values).flatten(1) == 0
    # A grammar outranks bans, or min_tokens could leave it with no token at all.
    floors = np.where(masked, _LOWEST_ALLOWED, -np.inf).astype(np.float32)[:, None]
    return torch.maximum(logits, upload(floors, device)).masked_fill_(banned[:, :vocab_size], -torch.inf)
