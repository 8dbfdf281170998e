"""Random matrices of GGUF's types."""

from dataclasses import replace

import torch

from snugllm._config.gguf.tensor_types import TensorType
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.gguf.blocks import repack
from snugllm._weights.matrices import built_in_runs
from snugllm._weights.storage import Shape

_SAMPLE_BLOCKS = 256


def random_matrix(kind: TensorType, shape: Shape, spread: float, generator: torch.Generator) -> PackedMatrix:
    """Random bytes, but for the float16 scales, which give the weights a mean of 0 and this spread."""

    def draw(rows: Shape, columns: int, scale: float) -> PackedMatrix:
        size = *rows, columns // kind.weights * kind.stored_bytes
        stored = torch.randint(256, size, dtype=torch.uint8, generator=generator, device=generator.device)
        return _with_scale(repack(stored, kind), scale, middle=(2**kind.bits - 1) / 2)

    scale = spread / dequantize(draw((_SAMPLE_BLOCKS,), kind.weights, 1), torch.float32).std().item()
    return built_in_runs(shape, lambda run: draw((run.stop - run.start, *shape[1:-1]), shape[-1], scale))


def _with_scale(matrix: PackedMatrix, scale: float, middle: float) -> PackedMatrix:
    """Each keeps its random sign."""
    if matrix.block_scales is not None:
        scales = torch.full_like(matrix.block_scales, scale).copysign(matrix.block_scales)
        mins = None if matrix.block_mins is None else scales * middle
        return replace(matrix, block_scales=scales, block_mins=mins)
    assert matrix.scales is not None
    scales = torch.full_like(matrix.scales, scale).copysign(matrix.scales)
    return replace(matrix, scales=scales, mins=None if matrix.mins is None else scales * middle)
