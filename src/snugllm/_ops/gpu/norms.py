"""RMS norms, alone and fused with the additions to the residual stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, cdiv, next_power_of_2, padded, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.interface import SideBranch

_TILE_ELEMENTS = 2048


@triton.jit
def _row(start, WIDTH: tl.constexpr):
    """[1, features] as stored. An absent weight is 1."""
    if start is None:
        return tl.full((1, 1), 1.0, tl.float32)
    else:
        features = tl.arange(0, padded(WIDTH))[None, :]
        return tl.load(start + features, mask=features < WIDTH, other=0.0)


@triton.jit
def _unit(x, eps, WIDTH: tl.constexpr):
    """Each row over its root mean square."""
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)


@triton.jit(do_not_specialize=["count"])
def _norm(x, weight, out, count, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    features = tl.arange(0, padded(WIDTH))[None, :]
    offsets, mask = rows * WIDTH + features, (rows < count) & (features < WIDTH)
    await_inputs(PDL)
    unit = _unit(tl.load(x + offsets, mask=mask, other=0.0), eps, WIDTH)
    normed = unit * _row(weight, WIDTH).to(tl.float32)
    tl.store(out + offsets, rounded(normed, out.dtype.element_ty), mask=mask)


def norm(gpu: GpuInfo, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    width = x.shape[-1]
    count, rows = x.numel() // width, max(1, _TILE_ELEMENTS // next_power_of_2(width))
    out = torch.empty_like(x)
    launch(gpu, _norm, (cdiv(count, rows),), x, weight, out, count, eps, width, rows, num_warps=_warps(width))
    return out


@triton.jit
def _add_norm(
    stream, branch, parts, dense_norm, parts_norm, branch_norm, scale, next_norm, new_stream, normed, eps,
    first_eps, WIDTH: tl.constexpr, PARTS: tl.constexpr, READERS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, padded(WIDTH))[None, :]
    # The weights come from far memory, so ask for all of them while the previous kernel still runs.
    dense_weight, parts_weight = _row(dense_norm, WIDTH), _row(parts_norm, WIDTH)
    branch_weight = _row(branch_norm, WIDTH)
    factor = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    next_weights = ()
    for reader in tl.static_range(READERS):
        next_weights += (_row(next_norm + reader * WIDTH, WIDTH),)
    await_inputs(PDL)

    old, x = _row(stream + row * WIDTH, WIDTH), _row(branch + row * WIDTH, WIDTH).to(tl.float32)
    if parts is not None:
        routed = tl.zeros(x.shape, tl.float32)
        for part in tl.static_range(PARTS):
            routed += _row(parts + (row * PARTS + part) * WIDTH, WIDTH).to(tl.float32)
        x = _unit(x, first_eps, WIDTH) * dense_weight.to(tl.float32)
        x += _unit(routed, first_eps, WIDTH) * parts_weight.to(tl.float32)
    if branch_norm is not None:
        x = _unit(x, first_eps if parts is None else eps, WIDTH) * branch_weight.to(tl.float32)
    total = rounded((old.to(tl.float32) + x) * factor, stream.dtype.element_ty)
    tl.store(new_stream + row * WIDTH + features, total, mask=features < WIDTH)
    unit = _unit(total, eps, WIDTH)
    for reader in tl.static_range(READERS):
        result = rounded(unit * next_weights[reader].to(tl.float32), stream.dtype.element_ty)
        target = normed + (reader * tl.num_programs(0) + row) * WIDTH
        tl.store(target + features, result, mask=features < WIDTH)


def add_norm(
    gpu: GpuInfo,
    stream: Tensor,
    branch: Tensor,
    eps: float,
    *,
    next_norm: Tensor | None,
    branch_norm: Tensor | None = None,
    side: SideBranch | None = None,
    scale: Tensor | None = None,
    shrunk: float = 1.0,
) -> tuple[Tensor, Tensor]:
    rows, width = stream.shape
    new_stream = torch.empty_like(stream)
    normed = new_stream if next_norm is None else stream.new_empty((*next_norm.shape[:-1], rows, width))
    parts, parts_norm, dense_norm = side or (None, None, None)
    launch(
        gpu, _add_norm, (rows,), stream, branch, parts, dense_norm, parts_norm, branch_norm, scale,
        next_norm, new_stream, normed, eps, eps * shrunk**2, WIDTH=width,
        PARTS=0 if parts is None else parts.shape[1],
        READERS=0 if next_norm is None else next_norm.numel() // width, num_warps=_warps(width),
    )  # fmt: skip
    return new_stream, normed


def _warps(width: int) -> int:
    return min(max(next_power_of_2(width) // 512, 4), 16)
