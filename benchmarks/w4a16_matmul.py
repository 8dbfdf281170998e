"""Times products by Gemma 4 31B's matrices in W4A16 (groups of 32), beside vLLM's Marlin if it is installed.

    python benchmarks/w4a16_matmul.py

Each figure is for one layer's four matrices in turn, as one CUDA graph with the L2 cache flushed before it.
Ours are those of `snugllm bench matmul`. They include the MLP's activation, and Marlin's do not.
"""

from functools import partial
from importlib.util import find_spec

import torch

from snugllm._cli.bench.kernels import graph_seconds
from snugllm._cli.bench.matmul import GROUP, SHAPES, measure, numbers, words

ROWS = 1, 5, 16, 40, 64, 128, 256, 2048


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


def run_layer(products, inputs):
    for product, x in zip(products, inputs, strict=True):
        product(x)


def marlin_microseconds():
    products = [marlin(*shape) for shape in SHAPES]
    layers = (partial(run_layer, products, [numbers(rows, width) for _, width in SHAPES]) for rows in ROWS)
    return [graph_seconds(layer) * 1e6 for layer in layers]


def main():
    columns = {
        kind: [record["microseconds"] for record in measure([kind], ROWS)] for kind in ("w4a16", "bfloat16")
    }
    if find_spec("vllm"):
        columns["marlin"] = marlin_microseconds()
    print(f"{torch.cuda.get_device_name()}, microseconds\n{'rows':>6}", *(f"{name:>10}" for name in columns))
    for rows, *times in zip(ROWS, *columns.values(), strict=True):
        print(f"{rows:>6}", *(f"{time:>10.1f}" for time in times))


if __name__ == "__main__":
    main()
