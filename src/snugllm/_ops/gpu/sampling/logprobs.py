"""A token's logprob and rank, and its row's best alternatives. Those are taken out one by one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.sampling.adjust import BLOCK, INFINITY, capped, ids_in, raw_logits
from snugllm._ops.reference import sampling as reference
from snugllm._ops.sampling import NO_LOGPROBS

_MOST_ONE_BY_ONE = 1024  # a longer list, such as the whole vocabulary, is sorted
_TILE = 64  # the blocks that a program reads
_LOG2_E, _LOWEST = tl.constexpr(LOG2_E), tl.constexpr(torch.finfo(torch.float32).min)
_any_rows = triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["token_ids", "tops"])


@triton.jit
def _in_order(raw, blocks, VOCAB: tl.constexpr):
    """The logits, with minus infinity kept for what is no token, or has been taken."""
    return tl.where(ids_in(blocks) < VOCAB, tl.where(raw > _LOWEST, raw, _LOWEST), -INFINITY)


@_any_rows
def _survey_raw(
    logits, token_ids, tops, maxima, ahead, sums,
    VOCAB: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each block's maximum. For the whole tile, its logsumexp and how many logits beat the token's."""
    row, tile = tl.program_id(1), tl.program_id(0)
    blocks, cell = tile * TILE + tl.arange(0, TILE), row * tl.num_programs(0) + tile
    logits += row.to(tl.int64) * VOCAB
    await_inputs(PDL)
    token = tl.load(token_ids + row)
    if (tl.load(tops + row) >= 0) & (token >= 0):
        raw = raw_logits(logits, blocks, VOCAB)
        block_maxima = tl.max(_in_order(raw, blocks, VOCAB), 1)
        tl.store(maxima + cell * TILE + tl.arange(0, TILE), block_maxima)
        tl.store(ahead + cell, tl.sum((raw > tl.load(logits + token).to(tl.float32)).to(tl.int32)))
        peak = capped(tl.max(block_maxima), CAP)
        weights = tl.where(ids_in(blocks) < VOCAB, tl.exp2((capped(raw, CAP) - peak) * _LOG2_E), 0.0)
        tl.store(sums + cell, peak + tl.log(tl.sum(weights)))


@triton.jit
def _write(cells, rows, logits, token, normalizer, CAP: tl.constexpr):
    logprob = capped(tl.load(logits + token).to(tl.float32), CAP) - normalizer
    tl.store(cells, token)
    tl.store(cells + rows, logprob.to(tl.int32, bitcast=True))


@_any_rows
def _report(
    logits, token_ids, tops, all_maxima, ahead, sums, out, rows,
    VOCAB: tl.constexpr, CAP: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, tiles, every = tl.program_id(0), tl.arange(0, padded(TILES)), tl.arange(0, padded(TILES * TILE))
    logits, out = logits + row.to(tl.int64) * VOCAB, out + row
    await_inputs(PDL)
    token, top = tl.load(token_ids + row), tl.load(tops + row).to(tl.int32)
    if (top >= 0) & (token >= 0):
        maxima = tl.load(all_maxima + row * TILES * TILE + every, every < TILES * TILE, other=-INFINITY)
        parts = tl.load(sums + row * TILES + tiles, tiles < TILES, other=-INFINITY)
        normalizer = tl.max(parts) + tl.log(tl.sum(tl.exp(parts - tl.max(parts))))
        tl.store(out, 1 + tl.sum(tl.load(ahead + row * TILES + tiles, tiles < TILES, other=0)))
        _write(out + rows, rows, logits, token, normalizer, CAP)
        last, last_id = tl.full((), INFINITY, tl.float32), tl.full((), -1, tl.int32)
        for rank in range(top):
            best = tl.max(maxima)
            number = tl.min(tl.where(maxima == best, every, TILES * TILE))
            block = number + tl.zeros((1,), tl.int32)
            x, ids = _in_order(raw_logits(logits, block, VOCAB), block, VOCAB), ids_in(block)
            taken = tl.where(best < last, -1, last_id)  # among equals, the ids up to this one
            last_id = tl.min(tl.where((x == best) & (ids > taken), ids, VOCAB - 1))
            behind = (x < best) | (x == best) & (ids > last_id)
            maxima, last = tl.where(every == number, tl.max(tl.where(behind, x, -INFINITY)), maxima), best
            _write(out + (3 + 2 * rank) * rows, rows, logits, last_id, normalizer, CAP)


def logprobs(
    gpu: GpuInfo, logits: Tensor, cap: float | None, token_ids: Tensor, tops: Tensor, most: int
) -> Tensor:
    if most > _MOST_ONE_BY_ONE:  # each of the two leaves zeros in the other's rows
        is_long = tops > _MOST_ONE_BY_ONE
        short_tops, long_tops = tops.masked_fill(is_long, NO_LOGPROBS), tops.where(is_long, NO_LOGPROBS)
        short = logprobs(gpu, logits, cap, token_ids, short_tops, _MOST_ONE_BY_ONE)
        table = reference.logprobs(logits, cap, token_ids, long_tops, most)
        table[: len(short)] += short
        return table
    rows, vocab_size = logits.shape
    tiles = cdiv(vocab_size, _TILE * BLOCK.value)
    maxima = logits.new_empty((rows, tiles * _TILE), dtype=torch.float32)
    ahead, sums = token_ids.new_empty((rows, tiles)), maxima.new_empty((rows, tiles))
    out = token_ids.new_zeros((3 + 2 * most, rows))
    given = logits.contiguous(), token_ids, tops, maxima, ahead, sums
    launch(gpu, _survey_raw, (tiles, rows), *given, vocab_size, cap, _TILE)
    launch(gpu, _report, (rows,), *given, out, rows, vocab_size, cap, tiles, _TILE)
    return out
