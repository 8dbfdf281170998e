"""Rounds activations to 8 bits of a fixed range."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, cdiv, rounded
from snugllm._ops.gpu.launch import await_inputs, launch

_TILE_ELEMENTS = 1024


@triton.jit(do_not_specialize=["rows"])
def _round_to_steps(
    x, steps, out, rows, WIDTH: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = cells < rows.to(tl.int64) * WIDTH
    step = tl.load(steps + cells % STEPS)
    await_inputs(PDL)
    value = tl.load(x + cells, mask=live, other=0.0).to(tl.float32)
    count = tl.minimum(tl.maximum(value / tl.where(step == 0, 1.0, step), -128.0), 127.0)
    whole = count + 12582912.0 - 12582912.0  # at 1.5 * 2^23, a float32 has no fraction
    tl.store(out + cells, rounded(tl.where(step == 0, value, whole * step), out.dtype.element_ty), mask=live)


def round_to_steps(gpu: GpuInfo, x: Tensor, steps: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    grid = (cdiv(x.numel(), _TILE_ELEMENTS),)
    launch(gpu, _round_to_steps, grid, x.contiguous(), steps, out, *x.shape, len(steps), _TILE_ELEMENTS)
    return out
