"""Reads blocks of logits as their request wants them. `reference/adjust.py` says what is computed."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from snugllm._ops import sampling
from snugllm._ops.gpu.info import INTERPRETED, LOG2_E
from snugllm._ops.reference.adjust import LOWEST_ALLOWED

BLOCK, INFINITY = tl.constexpr(sampling.BLOCK), tl.constexpr(float("inf"))
_LOG2_E, _LOWEST_ALLOWED = tl.constexpr(LOG2_E), tl.constexpr(LOWEST_ALLOWED)


class Row(NamedTuple):
    """What a kernel knows of a row of logits: scalars, and pointers to the row's own data."""

    logits: Any
    slot: Any
    position: Any  # of the token that is picked
    is_capped: Any
    biases: Any
    bans_hold: Any
    is_penalized: Any
    penalties: Any
    tallies: Any
    drafts: Any
    draft_count: Any
    mask: Any
    is_masked: Any
    closer: Any


@triton.jit
def penalties_of(settings, slot):
    """Whether there are any, and the three."""
    repetition, presence = tl.load(settings.repetition + slot), tl.load(settings.presence + slot)
    frequency = tl.load(settings.frequency + slot)
    return (repetition != 1) | (presence != 0) | (frequency != 0), (repetition, presence, frequency)


@triton.jit
def read_row(
    number, logits, slots, width, token_ids, positions, stride, settings, masks, VOCAB: tl.constexpr
):
    slot, depth = tl.load(slots + number // width), number % width
    place, closer = tl.load(masks.rows + 2 * number), tl.load(masks.rows + 2 * number + 1)
    position, biases = tl.load(positions + slot * stride + depth) + 1, tl.load(settings.biases + slot)
    is_penalized, penalties = penalties_of(settings, slot)
    # The cap keeps the order, which is all that a greedy row needs.
    is_capped = (tl.load(settings.top_k + slot) > 1) | is_penalized | (biases != 0)
    return Row(
        logits + number.to(tl.int64) * VOCAB, slot, position, is_capped,
        biases, position < tl.load(settings.banned_until + slot),
        is_penalized, penalties, settings.tallies + slot * VOCAB, token_ids + slot * stride + 1, depth,
        masks.bits.to(tl.pointer_type(tl.int64)) + place * tl.cdiv(VOCAB, BLOCK), place >= 0, closer,
    )  # fmt: skip


@triton.jit
def _reciprocal(x):
    """As exact as a division, which takes four more instructions to serve huge divisors."""
    if INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def capped(x, CAP: tl.constexpr):
    """CAP * tanh(x / CAP)."""
    if CAP is None:
        return x
    else:
        return tl.fma(_reciprocal(tl.exp2(x * (2 * _LOG2_E / CAP)) + 1), -2.0 * CAP, 1.0 * CAP)


@triton.jit
def ids_in(blocks):
    return blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def read_blocks(values, blocks, other, VOCAB: tl.constexpr):
    """[blocks, BLOCK] of a row that has a value for each token. Beyond its end, `other`."""
    ids = ids_in(blocks)
    return tl.load(values + ids, mask=ids < VOCAB, other=other)


@triton.jit
def _biased(x, blocks, row, VOCAB: tl.constexpr):
    entries, real = row.biases.to(tl.pointer_type(tl.int32)), blocks * BLOCK < VOCAB
    firsts, ends = tl.load(entries + blocks, real, other=0), tl.load(entries + blocks + 1, real, other=0)
    for step in range(0, tl.max(ends - firsts), 2):
        listed = firsts + step < ends
        tokens = tl.load(entries + firsts + step, listed, other=0)
        amounts = tl.load(entries + firsts + step + 1, listed, other=0).to(tl.float32, bitcast=True)
        tokens = tl.where((tokens < 0) & row.bans_hold, ~tokens, tokens)
        x += tl.where(ids_in(blocks) == tokens[:, None], amounts[:, None], 0.0)
    return x


@triton.jit
def _penalized(x, blocks, row, VOCAB: tl.constexpr):
    repetition, presence, frequency = row.penalties
    tallies = read_blocks(row.tallies, blocks, 0, VOCAB).to(tl.int32) & 0xFFFF
    for draft in range(row.draft_count):
        tallies += tl.where(ids_in(blocks) == tl.load(row.drafts + draft), 2, 0)
    damped = x * tl.where(x > 0, 1 / repetition, repetition)
    lowered = damped - (tallies >> 1) * frequency - presence
    return tl.where(tallies > 1, lowered, tl.where(tallies > 0, damped, x))


@triton.jit
def _unmasked(x, blocks, row, VOCAB: tl.constexpr, CAP: tl.constexpr):
    if row.is_capped:
        x = tl.where(x == -INFINITY, x, capped(x, CAP))
    if row.biases != 0:
        x = _biased(x, blocks, row, VOCAB)
    if row.is_penalized:
        x = _penalized(x, blocks, row, VOCAB)
    return x


@triton.jit
def raw_logits(logits, blocks, VOCAB: tl.constexpr):
    return read_blocks(logits, blocks, -INFINITY, VOCAB).to(tl.float32)


@triton.jit
def best_ending(row, end_ids, VOCAB: tl.constexpr, CAP: tl.constexpr):
    """The best logit of an end token, for the row's closer to take."""
    best, end = tl.full((), -INFINITY, tl.float32), tl.load(end_ids, row.closer >= 0, other=-1)
    while end >= 0:
        block = end // BLOCK + tl.zeros((1,), tl.int32)
        x = _unmasked(raw_logits(row.logits, block, VOCAB), block, row, VOCAB, CAP)
        best = tl.maximum(best, tl.max(tl.where(ids_in(block) == end, x, -INFINITY)))
        end_ids += 1
        end = tl.load(end_ids)
    return best


@triton.jit
def adjusted(raw, blocks, row, ending, VOCAB: tl.constexpr, CAP: tl.constexpr):
    """A branch is taken by a whole program or not at all, so a setting costs only the rows that have it."""
    x = _unmasked(raw, blocks, row, VOCAB, CAP)
    if row.is_masked:
        ids, words = ids_in(blocks), tl.load(row.mask + blocks, blocks * BLOCK < VOCAB, other=0)
        x = tl.maximum(x, tl.where(ids == row.closer, tl.maximum(ending, _LOWEST_ALLOWED), _LOWEST_ALLOWED))
        allowed = (words[:, None] >> tl.arange(0, BLOCK)[None, :]).to(tl.int32) & 1 != 0
        x = tl.where(allowed & (ids < VOCAB), x, -INFINITY)
    return x
