"""Masks for a step with drafts: each row's is that of a text in which the drafts before it were right."""

from collections.abc import Sequence

import numpy as np

from snugllm._engine.grammar.matcher import GrammarMatcher, token_masks
from snugllm._step import Ints, TokenMasks


def masks_through_drafts(
    matchers: Sequence[tuple[int, GrammarMatcher]], drafts: Ints, vocab_size: int
) -> TokenMasks:
    """A draft that its grammar forbids cannot be sampled, so the rows after it need no mask."""
    width = 1 + drafts.shape[1]
    going = [(request * width, matcher) for request, matcher in matchers]
    parts = [token_masks(going, vocab_size)]
    for depth in range(width - 1):
        bits, ahead = dict(zip(parts[-1].rows.tolist(), parts[-1].bits, strict=True)), []
        for row, matcher in going:
            draft = int(drafts[row // width, depth])
            if draft >= 0 and (row not in bits or bits[row][draft // 8] >> draft % 8 & 1):
                fork = matcher if depth else matcher.fork()
                if fork.advance(draft) is None:
                    ahead.append((row + 1, fork))
        parts.append(token_masks(going := ahead, vocab_size))

    firsts = np.cumsum([0, *(len(part.rows) for part in parts[:-1])])
    redirects = [
        part.eos_redirects + np.array([first, 0, 0], np.int32)
        for part, first in zip(parts, firsts, strict=True)
    ]
    return TokenMasks(
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.bits for part in parts]),
        np.concatenate(redirects),
    )
