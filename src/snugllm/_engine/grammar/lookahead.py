"""Masks for a step with drafts: each row's is that of a text in which the drafts before it were right."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snugllm._engine.grammar.matcher import GrammarMatcher, start_masks
from snugllm._step import Ints, TokenMasks


def masks_through_drafts(
    matchers: Sequence[tuple[int, GrammarMatcher]], drafts: Ints, bits: NDArray[np.uint8]
) -> TokenMasks:
    """`bits` needs a row for each matcher and for each of its drafts.

    A draft that its grammar forbids cannot be sampled, so the rows after it need no mask.
    """
    width = 1 + drafts.shape[1]
    going = [(request * width, matcher) for request, matcher in matchers]
    masks = start_masks(going, bits)()
    rows, redirects, filled = [masks.rows], [masks.eos_redirects], len(masks.rows)
    for depth, column in enumerate(drafts.T.tolist()):
        mask_of_row, ahead = dict(zip(masks.rows.tolist(), masks.bits, strict=True)), []
        for row, matcher in going:
            if _allows(mask_of_row.get(row), draft := column[row // width]):
                fork = matcher if depth else matcher.fork()
                if fork.advance(draft) is None:
                    ahead.append((row + 1, fork))
        masks = start_masks(going := ahead, bits[filled:])()
        rows.append(masks.rows)
        redirects.append(masks.eos_redirects + np.array([filled, 0, 0], np.int32))
        filled += len(masks.rows)
    return TokenMasks(np.concatenate(rows), bits[:filled], np.concatenate(redirects))


def _allows(mask: NDArray[np.uint8] | None, draft: int) -> bool:
    if mask is None:
        return draft >= 0
    return 0 <= draft < 8 * len(mask) and bool(mask.item(draft // 8) >> draft % 8 & 1)
