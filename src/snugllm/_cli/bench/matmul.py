"""Times the products of one layer of Gemma 4 31B on a GPU, by the kind of weights and the number of rows."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from snugllm._cli.bench.kernels import graph_seconds
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.launch import precompiling
from snugllm._ops.gpu.ops import TritonOps
from snugllm._ops.packed import Matrix, PackedMatrix

SHAPES = (16384, 5376), (5376, 8192), (43008, 5376), (5376, 21504)  # QKV, O, gate and up, down
GROUP = 32


def numbers(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device="cuda")


def _matrix(weights: str, rows: int, columns: int) -> Matrix:
    if weights == "w4a16":
        return PackedMatrix("uint4", words(rows, columns // 8), GROUP, numbers(rows, columns // GROUP) / 200)
    if weights == "fp8":
        codes = numbers(rows, columns).mul_(64).to(torch.float8_e4m3fn).view(torch.int32)
        scales = torch.full((rows,), 1 / 3200, device="cuda")
        return PackedMatrix("e4m3", codes, row_scales=scales, eight_bit_inputs=True)
    return numbers(rows, columns).div_(50)


def _run_layer(ops: TritonOps, matrices: Sequence[Matrix], inputs: Sequence[Tensor]) -> None:
    qkv, output, gate_up, down = zip(inputs, matrices, strict=True)
    ops.linear(*qkv)
    ops.linear(*output)
    ops.gated_linear(*gate_up, "gelu_tanh")
    ops.linear(*down)


def measure(kinds: Sequence[str], row_counts: Sequence[int]) -> Iterator[dict[str, str | float]]:
    """A record for each kind of weights and number of rows."""
    ops = TritonOps(GpuInfo.of(torch.device("cuda")))
    for weights in kinds:
        matrices = [_matrix(weights, *shape) for shape in SHAPES]
        layers = {
            rows: partial(_run_layer, ops, matrices, [numbers(rows, columns) for _, columns in SHAPES])
            for rows in row_counts
        }
        with precompiling():
            for layer in layers.values():
                layer()
        for rows, layer in layers.items():
            seconds = graph_seconds(layer)
            operations = 2 * rows * sum(height * width for height, width in SHAPES)
            yield {
                "weights": weights,
                "rows": rows,
                "microseconds": seconds * 1e6,
                "teraflops": operations / seconds / 1e12,
            }
