"""Products of 8-bit inputs by 8-bit weights, which the tensor cores make at twice the rate of 16-bit ones.

Each row of inputs is rounded to the weights' kind of code, under a scale of its own:

    y[token, row] = input_scales[token] * row_scales[row] * sum(input_codes[token] * codes[row])
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import activate
from snugllm._ops.gpu.info import GpuInfo, cdiv, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.packed.inputs import Quantized, quantized
from snugllm._ops.gpu.routing import Rosters, Routes, tile_pairs
from snugllm._ops.packed import PackedMatrix

_DEPTH = 128


@dataclass(frozen=True)
class Tile:
    """A program multiplies `tokens` inputs by `width` rows of weights, `depth` columns at a time."""

    tokens: int
    width: int
    depth: int
    warps: int
    stages: int


def suits(gpu: GpuInfo, matrix: PackedMatrix) -> bool:
    """Whether the checkpoint expects 8-bit inputs, and the GPU can multiply them."""
    has_units = gpu.capability >= (89 if matrix.code == "e4m3" else 80)
    symmetric = matrix.zeros is None and matrix.column_order is None
    # Scales by group stall the asynchronous tensor cores of data-centre GPUs, where 16 bits are then faster.
    scalable = not matrix.group or (matrix.group % _DEPTH == 0 and gpu.capability // 10 not in (9, 10))
    return matrix.eight_bit_inputs and has_units and symmetric and scalable and matrix.shape[-1] % 64 == 0


def choose_tile(gpu: GpuInfo, matrix: PackedMatrix) -> Tile:
    if gpu.hopper and matrix.code == "e4m3":
        return Tile(128, 256, _DEPTH, 8, 4)
    return Tile(128, 128, _DEPTH, 8 if matrix.group else 4, 3)


@triton.jit(do_not_specialize=["rows"])
def _eight_bit_product(
    x, x_scales, codes, scales, row_scales, out, rows, rosters, counts, shares, EXPERTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With EXPERTS, `out` has a row for each pair. With an activation, the weights stack gate over up."""
    tl.static_assert(GROUP % DEPTH == 0, "a step's columns share their scales")
    INTEGER: tl.constexpr = x.dtype.element_ty == tl.int8
    STACK: tl.constexpr = 1 if ACTIVATION is None else 2
    COLUMNS: tl.constexpr = WIDTH // STACK
    BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    await_inputs(PDL)
    if EXPERTS:
        block = tl.program_id(0) % BLOCKS
        expert, tokens, live = tile_pairs(rosters, counts, rows, tl.program_id(0) // BLOCKS, EXPERTS, TOKENS)
        if expert >= EXPERTS:
            return
        rows_before = expert.to(tl.int64) * (STACK * OUTPUTS)
    else:
        # Programs that run together take a band of 16 token tiles, so both operands stay in the L2 cache.
        band, place = tl.program_id(0) // (16 * BLOCKS) * 16, tl.program_id(0) % (16 * BLOCKS)
        height = tl.minimum(tl.cdiv(rows, TOKENS) - band, 16)
        block, tokens = place // height, (band + place % height) * TOKENS + tl.arange(0, TOKENS)
        live, tokens, rows_before = tokens < rows, tl.minimum(tokens, rows - 1), 0

    # A gate's row lies next to its up row, so that one thread ends up with both results.
    lanes, depth = tl.arange(0, WIDTH), tl.arange(0, DEPTH)[None, :]
    weight_rows = lanes % STACK * OUTPUTS + tl.minimum(block * COLUMNS + lanes // STACK, OUTPUTS - 1)
    x += (tokens // PAIRS_PER_INPUT).to(tl.int64)[:, None] * INPUTS + depth
    codes += (rows_before + weight_rows.to(tl.int64))[:, None] * INPUTS + depth
    y = tl.zeros((TOKENS, WIDTH), tl.int32 if INTEGER and not GROUP else tl.float32)
    for first in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            inputs, weights = tl.load(x + first), tl.load(codes + first)
        else:
            inputs = tl.load(x + first, mask=first + depth < INPUTS, other=0.0)
            weights = tl.load(codes + first, mask=first + depth < INPUTS, other=0.0)
        if INTEGER:
            weights ^= -128  # the codes are stored plus their midpoint
        if GROUP:
            cells = rows_before * tl.cdiv(INPUTS, GROUP) + first // GROUP * (STACK * OUTPUTS) + weight_rows
            y += (
                tl.dot(inputs, tl.trans(weights)).to(tl.float32)
                * tl.load(scales + cells).to(tl.float32)[None, :]
            )
        else:
            y = tl.dot(inputs, tl.trans(weights), y, out_dtype=y.dtype)

    factors = tl.load(x_scales + tokens // PAIRS_PER_INPUT)
    if shares is not None:
        factors *= tl.load(shares + tokens)
    result = y.to(tl.float32) * factors[:, None]
    if row_scales is not None:
        result *= tl.load(row_scales + rows_before + weight_rows)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, (TOKENS, COLUMNS, 2)))
        result = activate(gate, ACTIVATION) * up
    outputs = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    target = out + tokens.to(tl.int64)[:, None] * OUTPUTS + outputs
    tl.store(target, rounded(result, out.dtype.element_ty), mask=live[:, None] & (outputs < OUTPUTS))


def product(
    gpu: GpuInfo,
    x: Tensor,
    matrix: PackedMatrix,
    activation: Activation | None,
    routed: tuple[Routes, Rosters] | None = None,
) -> Tensor:
    """[tokens, outputs], or for a stack of experts [pairs, outputs] as `grouped_product` makes it."""
    *experts, height, width = matrix.shape
    inputs, tile = quantized(gpu, x, matrix.code), choose_tile(gpu, matrix)
    rows = pairs = len(x)
    tiles = cdiv(rows, tile.tokens)
    lists: tuple[Tensor | None, ...] = None, None, None
    if routed:
        routes, rosters = routed
        rows, pairs = len(routes.chosen), routes.chosen.numel()
        tiles = routes.most_tiles(experts[0], tile.tokens)
        lists = (*rosters, None if activation else routes.shares)
    out = x.new_empty((pairs, height // (2 if activation else 1)))
    launch(
        gpu, _eight_bit_product, (tiles * cdiv(height, tile.width),), *inputs,
        matrix.words.view(inputs.codes.dtype), matrix.scales, matrix.row_scales, out, rows, *lists,
        sum(experts), pairs // len(x), width, out.shape[1], matrix.group, activation, tile.tokens, tile.width,
        tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def library_suits(gpu: GpuInfo, x: Tensor, matrix: PackedMatrix) -> bool:
    """PyTorch's own kernel is the fastest on Hopper. It takes e4m3 with a scale for each row, to bfloat16."""
    operands = matrix.code == "e4m3" and x.dtype == torch.bfloat16 and matrix.shape[0] % 16 == 0
    return x.is_cuda and gpu.hopper and operands


def library_product(inputs: Quantized, matrix: PackedMatrix) -> Tensor:
    assert matrix.row_scales is not None
    codes, scales = inputs
    weights = matrix.words.view(codes.dtype).T
    return torch._scaled_mm(
        codes,
        weights,
        scales[:, None],
        matrix.row_scales[None],
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
