"""The best token under an int8 head, from rough logits and a few rows' low bits. See `Ops.refined_argmax`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, cdiv, padded
from snugllm._ops.gpu.launch import await_inputs, launch, new_indices
from snugllm._ops.interface import SHORTLIST

_SHORTLIST = tl.constexpr(SHORTLIST)
_GROUPS_PER_PROGRAM = 16


@triton.jit
def _refine(
    rough, x, low_bits, steps, logits, ids, VOCAB: tl.constexpr, HALF: tl.constexpr, GROUPS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, groups = tl.program_id(1).to(tl.int64), tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    members = (
        tl.arange(0, padded((VOCAB + _SHORTLIST - 1) // _SHORTLIST))[:, None] * _SHORTLIST + groups[None, :]
    )
    columns = tl.arange(0, padded(HALF))[None, :]
    await_inputs(PDL)
    rivals = tl.load(rough + row * VOCAB + members, mask=members < VOCAB, other=-float("inf")).to(tl.float32)
    first = tl.load(x + row * 2 * HALF + columns, mask=columns < HALF, other=0.0).to(tl.float32)
    second = tl.load(x + (row * 2 + 1) * HALF + columns, mask=columns < HALF, other=0.0).to(tl.float32)
    peaks = tl.max(rivals, 0)
    best = tl.minimum(tl.min(tl.where(rivals == peaks[None, :], members, VOCAB), 0), VOCAB - 1)
    bits, step = (
        tl.load(low_bits + best[:, None] * HALF + columns, mask=columns < HALF),
        tl.load(steps + best),
    )
    rest = tl.sum((bits & 15).to(tl.float32) * first + (bits >> 4).to(tl.float32) * second, 1)
    tl.store(logits + row * _SHORTLIST + groups, peaks + rest * step / 16)
    tl.store(ids + row * _SHORTLIST + groups, best)


@triton.jit
def _pick_refined(logits, ids, out, VOCAB: tl.constexpr, PDL: tl.constexpr):
    cells = tl.program_id(0) * _SHORTLIST + tl.arange(0, _SHORTLIST)
    await_inputs(PDL)
    rivals, candidates = tl.load(logits + cells), tl.load(ids + cells)
    tl.store(out + tl.program_id(0), tl.min(tl.where(rivals == tl.max(rivals), candidates, VOCAB - 1)))


def refined_argmax(gpu: GpuInfo, rough: Tensor, x: Tensor, low_bits: Tensor, steps: Tensor) -> Tensor:
    (rows, vocab_size), out = rough.shape, new_indices(rough, len(rough), torch.int32)
    shortlist = steps.new_empty((rows, SHORTLIST)), out.new_empty((rows, SHORTLIST))
    launch(
        gpu, _refine, (cdiv(SHORTLIST, _GROUPS_PER_PROGRAM), rows), rough, x, low_bits, steps, *shortlist,
        *low_bits.shape, _GROUPS_PER_PROGRAM, num_warps=8,
    )  # fmt: skip
    launch(gpu, _pick_refined, (rows,), *shortlist, out, vocab_size)
    return out
