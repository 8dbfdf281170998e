"""Times products by Gemma 4 31B's matrices in W4A16 (groups of 32), beside vLLM's Marlin if it is installed.

    python benchmarks/w4a16_matmul.py

Each figure is for one layer's four matrices in turn, as one CUDA graph with the L2 cache flushed before it.
"""

from functools import partial
from importlib.util import find_spec

import torch
from torch.nn.functional import linear

from snugllm._cli.bench.kernels import graph_seconds
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.launch import precompiling
from snugllm._ops.gpu.ops import TritonOps
from snugllm._ops.packed import PackedMatrix

SHAPES = (16384, 5376), (5376, 8192), (43008, 5376), (5376, 21504)  # outputs, inputs
ROWS = 1, 16, 64, 2048
GROUP = 32


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device="cuda")


def numbers(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ours(outputs, inputs):
    matrix = PackedMatrix(
        "uint4", words(outputs, inputs // 8), GROUP, numbers(outputs, inputs // GROUP) / 200
    )
    return partial(TritonOps(GpuInfo.of(torch.device("cuda"))).linear, weight=matrix)


def marlin(outputs, inputs):
    """Random codes need no repacking."""
    from vllm import _custom_ops
    from vllm.scalar_type import scalar_types

    codes, scales = words(inputs // 16, outputs * 2), numbers(inputs // GROUP, outputs) / 200
    workspace = torch.zeros(1024, dtype=torch.int32, device="cuda")
    return lambda x: _custom_ops.marlin_gemm(
        x, None, codes, None, scales, None, None, workspace, scalar_types.uint4b8, len(x), outputs, inputs,
        use_fp32_reduce=True,
    )  # fmt: skip


def bfloat16(outputs, inputs):
    return partial(linear, weight=numbers(outputs, inputs) / 50)


def run_layer(products, inputs):
    for product, x in zip(products, inputs, strict=True):
        product(x)


def main():
    kinds = [ours, bfloat16, *([marlin] if find_spec("vllm") else [])]
    layers = {kind.__name__: [kind(*shape) for shape in SHAPES] for kind in kinds}
    inputs = {rows: [numbers(rows, width) for _, width in SHAPES] for rows in ROWS}
    with precompiling():
        for x in inputs.values():
            run_layer(layers["ours"], x)
    print(f"{torch.cuda.get_device_name()}, microseconds\n{'rows':>6}", *(f"{name:>10}" for name in layers))
    for rows, x in inputs.items():
        times = (graph_seconds(partial(run_layer, products, x)) for products in layers.values())
        print(f"{rows:>6}", *(f"{seconds * 1e6:>10.1f}" for seconds in times))


if __name__ == "__main__":
    main()
