"""Passes over whole rows of logits, each in one kernel. `reference/adjust.py` says what they compute."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.interface import FullRows
from snugllm._ops.reference.adjust import LOWEST_ALLOWED

BLOCK = 64  # logits, whose maximum lets later passes skip them
_TILE = 2048
_INDICES, _SETTINGS = tl.constexpr(6), tl.constexpr(7)  # the columns of `FullRows`
_LOWEST_ALLOWED = tl.constexpr(LOWEST_ALLOWED)


@triton.jit
def _capped(x, CAP: tl.constexpr):
    if CAP is None:
        return x
    else:
        return CAP - 2 * CAP / (tl.exp(x * (2 / CAP)) + 1)  # CAP * tanh(x / CAP)


@triton.jit
def _biased_and_penalized(
    ids, real, raw, biases, has_biases, penalties, tallies, drafts, draft_count, CAP: tl.constexpr
):  # fmt: skip
    x = tl.where(tl.abs(raw) == float("inf"), raw, _capped(raw, CAP))
    if has_biases != 0:
        x += tl.load(biases + ids, mask=real, other=0.0)
    repetition, presence, frequency = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        tally = tl.load(tallies + ids, mask=real, other=0).to(tl.int32) & 0xFFFF
        for draft in range(draft_count):
            tally += tl.where(ids == tl.load(drafts + draft), 2, 0)
        generated = tally >> 1
        damped = tl.where(x > 0, x / repetition, x * repetition)
        x = tl.where(tally > 0, damped - generated * frequency - tl.where(generated > 0, presence, 0.0), x)
    return x


@triton.jit(
    do_not_specialize=["draft_count", "has_biases"],
    do_not_specialize_on_alignment=["indices", "settings", "drafts", "redirects"],
)
def _adjust(
    logits, indices, settings, drafts, draft_count, tallies, biases, has_biases, masks, redirects, out,
    maxima, VOCAB: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    n, tile = tl.program_id(1).to(tl.int64), tl.program_id(0)
    blocks = tile * (TILE // BLOCK) + tl.arange(0, TILE // BLOCK)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = ids < VOCAB
    await_inputs(PDL)
    indices += n * _INDICES
    row, slot, mask = tl.load(indices), tl.load(indices + 1), tl.load(indices + 3)
    logits += row * VOCAB
    changes = (
        biases + n * VOCAB, has_biases, settings + n * _SETTINGS + 4, tallies + slot * VOCAB,
        drafts + row * draft_count, draft_count,
    )  # fmt: skip
    raw = tl.load(logits + ids, mask=real, other=-float("inf")).to(tl.float32)
    x = _biased_and_penalized(ids, real, raw, *changes, CAP)
    if mask >= 0:
        for redirect in range(tl.load(indices + 4), tl.load(indices + 5)):
            end, closer = tl.load(redirects + 3 * redirect + 1), tl.load(redirects + 3 * redirect + 2)
            ending = _biased_and_penalized(end, end >= 0, tl.load(logits + end).to(tl.float32), *changes, CAP)
            x = tl.where(ids == closer, tl.maximum(x, ending), x)
        octets = tl.load(masks + mask * tl.cdiv(VOCAB, 8) + ids // 8, mask=real, other=0).to(tl.int32)
        x = tl.where(real & (octets >> ids % 8 & 1 != 0), tl.maximum(x, _LOWEST_ALLOWED), -float("inf"))
    x = tl.where((raw < float("inf")) & (x == x), x, float("inf"))  # NaN too shows in the maximum
    tl.store(out + n * tl.num_programs(0) * TILE + ids, x)
    tl.store(maxima + n * tl.num_programs(0) * (TILE // BLOCK) + blocks, tl.max(x, 1))


def adjusted_blocks(gpu: GpuInfo, logits: Tensor, cap: float | None, rows: FullRows) -> tuple[Tensor, Tensor]:
    """The rows' own logits, as float32 [rows, blocks, BLOCK], and each block's maximum."""
    count, vocab_size = len(rows.indices), logits.shape[1]
    tiles = cdiv(vocab_size, _TILE)
    out = logits.new_empty((count, tiles * _TILE // BLOCK, BLOCK), dtype=torch.float32)
    maxima = out.new_empty(out.shape[:2])
    launch(
        gpu, _adjust, (tiles, count), logits, rows.indices, rows.settings, rows.earlier_drafts,
        rows.earlier_drafts.shape[1], rows.tallies, out if rows.biases is None else rows.biases,
        int(rows.biases is not None), rows.masks, rows.eos_redirects, out, maxima, vocab_size, cap,
        BLOCK, _TILE,
    )  # fmt: skip
    return out, maxima


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def _rank_in_tile(
    logits, token_ids, ahead, sums, VOCAB: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(1).to(tl.int64), tl.program_id(0)
    ids, cell = tile * TILE + tl.arange(0, TILE), row * tl.num_programs(0) + tile
    await_inputs(PDL)
    raw = tl.load(logits + row * VOCAB + ids, mask=ids < VOCAB, other=-float("inf")).to(tl.float32)
    own = tl.load(logits + row * VOCAB + tl.load(token_ids + row)).to(tl.float32)
    tl.store(ahead + cell, tl.sum((raw > own).to(tl.int32)) + (tile == 0))
    x = tl.where(ids < VOCAB, _capped(raw, CAP), -float("inf"))
    peak = tl.maximum(tl.max(x), _LOWEST_ALLOWED)
    tl.store(sums + cell, peak + tl.log(tl.sum(tl.exp(x - peak))))


def rank(gpu: GpuInfo, logits: Tensor, cap: float | None, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocab_size = logits.shape
    shape = rows, cdiv(vocab_size, _TILE)
    ahead, sums = logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)
    launch(gpu, _rank_in_tile, shape[::-1], logits, token_ids, ahead, sums, vocab_size, cap, _TILE)
    return ahead.sum(1), sums.logsumexp(1)
