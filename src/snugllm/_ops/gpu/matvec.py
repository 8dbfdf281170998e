"""A matrix times one row of activations: all that a lone request's decode step spends its time on.

A program has no loop. It asks for all of its weights at once, and does so before the previous kernel has
finished, so memory stays busy through the small kernels that lie between two matrices.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import activate
from snugllm._ops.gpu.info import GpuInfo, cdiv, next_power_of_2, rounded
from snugllm._ops.gpu.launch import await_inputs, launch

MAX_INPUTS = 32768  # a longer row of weights does not fit in a program's registers
_WARP_COLUMNS = 256  # 16 bytes for each lane
_LOADS_PER_THREAD = 6


@dataclass(frozen=True)
class MatvecShape:
    """A program takes `rows` rows of the matrix, `columns` at a time."""

    rows: int
    columns: int
    warps: int


def choose_shape(inputs: int, matrices: int) -> MatvecShape:
    """Put as few warps side by side on a row as its length allows."""
    loads = matrices * cdiv(inputs, _WARP_COLUMNS)
    abreast = min(next_power_of_2(cdiv(loads, _LOADS_PER_THREAD)), 16)
    warps = max(abreast, 4)
    rows_per_warp = 2 if 2 * loads <= _LOADS_PER_THREAD else 1
    return MatvecShape(warps // abreast * rows_per_warp, abreast * _WARP_COLUMNS, warps)


@triton.jit
def load_rows(starts, live, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, POLICY: tl.constexpr):
    blocks = ()
    for first in tl.static_range(0, INPUTS, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask = live[:, None] & (columns < INPUTS)
        blocks += (tl.load(starts[:, None] + columns, mask=mask, other=0.0, eviction_policy=POLICY),)
    return blocks


@triton.jit
def products(weights, x):
    sums = tl.zeros(weights[0].shape, tl.float32)
    for block in tl.static_range(len(weights)):
        sums += weights[block].to(tl.float32) * x[block].to(tl.float32)
    return tl.sum(sums, 1)


@triton.jit
def _matvec(
    x, weight, factors, chosen, shares, out, x_stride, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, STACKED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    tl.static_assert(not STACKED or factors is None, "the gate multiplies the up rows or `factors`")
    rows, part = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    live = rows < OUTPUTS
    if chosen is not None:
        await_inputs(PDL)
        weight += tl.load(chosen + part).to(tl.int64) * (OUTPUTS * INPUTS * (1 + STACKED))
    weights = load_rows(weight + rows * INPUTS, live, INPUTS, COLUMNS, "evict_first")
    if STACKED:
        up_weights = load_rows(weight + (OUTPUTS + rows) * INPUTS, live, INPUTS, COLUMNS, "evict_first")
    if chosen is None:
        await_inputs(PDL)

    inputs = load_rows(x + part * x_stride + rows * 0, live, INPUTS, COLUMNS, "")
    y = products(weights, inputs)
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    if STACKED:
        y *= products(up_weights, inputs)
    if factors is not None:
        y *= tl.load(factors + rows, mask=live, other=0.0).to(tl.float32)
    if shares is not None:
        y *= tl.load(shares + part)
    tl.store(out + part * OUTPUTS + rows, rounded(y, out.dtype.element_ty), mask=live)


def matvec(
    gpu: GpuInfo,
    x: Tensor,
    weight: Tensor,
    activation: Activation | None = None,
    factors: Tensor | None = None,
    chosen: Tensor | None = None,
    shares: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T`. An activated result is multiplied by `factors` or else by the matrix's lower half.

    With `chosen`, `weight` holds experts, and row i of the result comes from expert `chosen[i]`, times
    `shares[i]`. Then x has one row for all of them, or one for each.
    """
    stacked = activation is not None and factors is None
    outputs, inputs = weight.shape[-2] // (1 + stacked), weight.shape[-1]
    parts = 1 if chosen is None else chosen.numel()
    shape = choose_shape(inputs, 1 + stacked)
    out = x.new_empty((parts, outputs))
    launch(
        gpu, _matvec, (cdiv(outputs, shape.rows), parts), x, weight, factors, chosen, shares, out,
        inputs * (len(x) > 1), inputs, outputs, activation, stacked, shape.rows, shape.columns,
        num_warps=shape.warps,
    )  # fmt: skip
    return out
