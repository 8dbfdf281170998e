"""What a request changes in its logits before a token is drawn: the cap, biases, penalties and its mask."""

import torch
from torch import Tensor

from snugllm._ops.sampling import MaskTable

LOWEST_ALLOWED = -1e30  # a grammar outranks bans, or min_tokens could leave it with no token at all


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """A float32 copy of the logits, squeezed into (-cap, cap) where the model asks for that."""
    logits = logits.to(torch.float32, copy=True)
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def biased(logits: Tensor, biases: Tensor, bans_hold: bool) -> Tensor:
    entries = biases[int(biases[0]) :].view(-1, 2)
    tokens, amounts = (entries if bans_hold else entries[entries[:, 0] >= 0]).T
    return logits.index_add_(0, torch.where(tokens < 0, ~tokens, tokens), amounts.view(torch.float32))


def penalized(
    logits: Tensor, tallies: Tensor, drafts: list[int], repetition: float, presence: float, frequency: float
) -> Tensor:
    tallies = tallies.int() & 0xFFFF
    for draft in drafts:
        tallies[draft] += 2 * (draft >= 0)
    generated = tallies >> 1
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(tallies > 0, damped - generated * frequency - (generated > 0) * presence, logits)


def masked(logits: Tensor, masks: MaskTable, place: int, closer: int) -> Tensor:
    if closer >= 0:
        end_ids = masks.end_ids.tolist()
        logits[closer] = logits[[closer, *end_ids[: end_ids.index(-1)]]].max()
    allowed = (masks.bits[place, :, None] >> torch.arange(8, device=logits.device) & 1).flatten()
    return logits.clamp(min=LOWEST_ALLOWED).masked_fill_(allowed[: len(logits)] == 0, -torch.inf)
