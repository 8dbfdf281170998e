"""What a request changes in its logits before a token is drawn: the cap, biases, penalties and its mask."""

import torch
from torch import Tensor

LOWEST_ALLOWED = -1e30  # a grammar outranks bans, or min_tokens could leave it with no token at all


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """A float32 copy of the logits, squeezed into (-cap, cap) where the model asks for that."""
    logits = logits.to(torch.float32, copy=True)
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def rank(logits: Tensor, cap: float | None, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    return (logits > logits.gather(1, token_ids[:, None].long())).sum(-1) + 1, capped(logits, cap).logsumexp(
        -1
    )


def penalized(
    logits: Tensor, tallies: Tensor, drafts: list[int], repetition: float, presence: float, frequency: float
) -> Tensor:
    tallies = tallies.int() & 0xFFFF
    for draft in drafts:
        tallies[draft] += 2 * (draft >= 0)
    generated = tallies >> 1
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(tallies > 0, damped - generated * frequency - (generated > 0) * presence, logits)


def masked(logits: Tensor, bits: Tensor, eos_redirects: list[list[int]]) -> Tensor:
    for _, end, closer in eos_redirects:
        logits[closer] = logits[closer].maximum(logits[end])
    allowed = (bits[:, None] >> torch.arange(8, device=bits.device) & 1).flatten()[: len(logits)]
    return logits.clamp(min=LOWEST_ALLOWED).masked_fill_(allowed == 0, -torch.inf)
