"""Adds up the partial sums of a product whose columns were split between blocks, to fill the GPU."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import activate
from snugllm._ops.gpu.info import GpuInfo, cdiv, rounded
from snugllm._ops.gpu.launch import await_inputs, launch

MAX_SPLITS = 8
_BLOCK = 512


@triton.jit(do_not_specialize=["splits", "width_16s", "first_16s", "outputs_16s"])
def _sum_splits(
    partial, out, splits, width_16s, first_16s, outputs_16s, ACTIVATION: tl.constexpr,
    MOST: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Sizes come in sixteens, which tells the compiler their alignment without a variant for each."""
    token, tokens, width = tl.program_id(1), tl.num_programs(1), width_16s * 16
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = (outputs_16s - first_16s) * (16 if ACTIVATION is None else 32)  # the rest of a row is padding
    await_inputs(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MOST):
        live = rows < real * tl.minimum(splits - split, 1)
        total += tl.load(partial + (split * tokens + token) * width + rows, mask=live, other=0.0)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, (BLOCK // 2, 2)))
        total = activate(gate, ACTIVATION) * up
    outputs = first_16s * 16 + tl.program_id(0) * total.shape[0] + tl.arange(0, total.shape[0])
    target = out + token.to(tl.int64) * (outputs_16s * 16) + outputs
    tl.store(target, rounded(total, out.dtype.element_ty), mask=outputs < outputs_16s * 16)


def sum_splits(gpu: GpuInfo, partial: Tensor, out: Tensor, first: int, activation: Activation | None) -> None:
    """Fill `out[:, first:]` from float32 [splits, tokens, rows], in which a gate lies beside its up row."""
    splits, tokens, width = partial.shape
    grid = cdiv(width, _BLOCK), tokens
    sizes = splits, width // 16, first // 16, out.shape[1] // 16
    launch(gpu, _sum_splits, grid, partial, out, *sizes, activation, MAX_SPLITS, _BLOCK)


def split_product(
    gpu: GpuInfo, x: Tensor, outputs: int, splits: int, multiply: Callable[[Tensor], None]
) -> Tensor:
    """`multiply` fills what it is given: the result itself, or else each split's float32 sums."""
    out = x.new_empty((len(x), outputs))
    if splits == 1:
        multiply(out)
    else:
        multiply(sums := x.new_empty((splits, *out.shape), dtype=torch.float32))
        sum_splits(gpu, sums, out, 0, None)
    return out
