"""Hands tokens from one step to the next: a kernel at each end of a step, where torch takes thirty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm import _step
from snugllm._ops.gpu.info import GpuInfo, cdiv, padded
from snugllm._ops.gpu.launch import await_inputs, launch, new_indices

_LAST_SAMPLED, _NO_DRAFT, _REJECTED = map(tl.constexpr, (_step.LAST_SAMPLED, _step.NO_DRAFT, _step.REJECTED))
_BLOCK = 128


@triton.jit(do_not_specialize=["positions_at", "inputs_stride", "out_stride", "count", "stride", "width"])
def _resolve(
    latest, positions_at, inputs, inputs_stride, out, out_stride, count, stride, width, CELLS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, live = columns * stride, columns < count
    await_inputs(PDL)
    token_ids = tl.load(inputs + rows, mask=live, other=0)
    positions = tl.load(inputs + inputs_stride + rows, mask=live, other=0)
    slots = tl.load(inputs + 2 * inputs_stride + rows, mask=live, other=0)
    cells, unknown = latest + slots * CELLS + rows % width, token_ids == _LAST_SAMPLED
    token_ids = tl.maximum(tl.load(cells, mask=unknown, other=token_ids), 0)
    tl.store(out + columns, token_ids, mask=live)
    tl.store(
        out + out_stride + columns, tl.load(cells + positions_at, mask=unknown, other=positions), mask=live
    )
    tl.store(out + 2 * out_stride + columns, slots, mask=live)


def resolve(gpu: GpuInfo, latest: Tensor, inputs: Tensor, width: int, out: Tensor) -> None:
    count = out.shape[1]
    launch(
        gpu, _resolve, (cdiv(count, _BLOCK),), latest, latest.stride(0), inputs, inputs.stride(0), out,
        out.stride(0), count, inputs.shape[1] // count, width, latest.shape[2], _BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["positions_at", "width"], do_not_specialize_on_alignment=["slots", "sampled"])
def _accept(
    latest, positions_at, slots, sampled, verdicts, token_ids, counts, last_rows, width, CELLS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    run, places = tl.program_id(0), tl.arange(0, padded(CELLS))
    await_inputs(PDL)
    cells = latest + tl.load(slots + run) * CELLS + places
    samples = tl.load(sampled + run * width + places, mask=places < width, other=0)
    fed = tl.load(cells, mask=places < width, other=0)
    drafts = tl.load(cells + 1, mask=places + 1 < width, other=_NO_DRAFT)
    positions = tl.load(cells + positions_at, mask=places < CELLS)
    if verdicts is None:
        right = samples == drafts
    else:
        right = tl.load(verdicts + run * (width - 1) + places, mask=drafts >= 0, other=0) != 0
        samples = tl.where(right, drafts, samples)
    last = tl.min(tl.where(right, width, places))
    dropped = tl.where(fed == _NO_DRAFT, _NO_DRAFT, _REJECTED)
    tl.store(
        token_ids + run * width + places, tl.where(places <= last, samples, dropped), mask=places < width
    )
    tl.store(counts + run, last + 1)
    tl.store(last_rows + run, run * width + last)
    tl.store(cells - places, samples, mask=places == last)
    tl.store(cells + positions_at, positions + last + 1, mask=places < CELLS)


def accept(
    gpu: GpuInfo, latest: Tensor, slots: Tensor, sampled: Tensor, verdicts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    runs, width = sampled.shape
    out = torch.empty_like(sampled), sampled.new_empty(runs), new_indices(sampled, runs, torch.int64)
    launch(
        gpu, _accept, (runs,), latest, latest.stride(0), slots, sampled, verdicts, *out, width,
        latest.shape[2], num_warps=1,
    )  # fmt: skip
    return out
