"""Looks tokens up in a plain table. Unlike torch's kernels, this lets the next one start early."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, cdiv, rounded
from snugllm._ops.gpu.launch import await_inputs, launch

_TILE_ELEMENTS = 1024


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def _embed(table, token_ids, beside, out, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target, real = out + row * WIDTH * (1 if beside is None else 2) + columns, columns < WIDTH
    await_inputs(PDL)
    token_id = tl.load(token_ids + row).to(tl.int64)
    if beside is not None:
        tl.store(target + WIDTH, tl.load(beside + row * WIDTH + columns, mask=real), mask=real)
    embedded = tl.load(table + token_id * WIDTH + columns, mask=real).to(tl.float32) * scale
    tl.store(target, rounded(embedded, out.dtype.element_ty), mask=real)


def embed(
    gpu: GpuInfo, table: Tensor, token_ids: Tensor, dtype: torch.dtype, scale: float, beside: Tensor | None
) -> Tensor:
    width = table.shape[1]
    out = token_ids.new_empty((len(token_ids), width * (1 if beside is None else 2)), dtype=dtype)
    grid = len(token_ids), cdiv(width, _TILE_ELEMENTS)
    launch(gpu, _embed, grid, table, token_ids.contiguous(), beside, out, scale, width, _TILE_ELEMENTS)
    return out
