"""Times one row times 31B's two MLP matrices in each of GGUF's types, as a share of a copy's bandwidth."""

import sys

import torch

from snugllm._config.gguf.tensor_types import QUANTIZED
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.ops import TritonOps
from snugllm._weights.gguf.dummy import random_matrix

HIDDEN, WIDTH = 5376, 21504
REPEATS = 12


def seconds(run):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPEATS):
            run()
    return replay_seconds(graph) / REPEATS


def replay_seconds(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def mlp_bandwidth(ops, kind):
    """The two matrices together are larger than the L2 cache."""
    generator = torch.Generator("cuda").manual_seed(0)
    gate_up, down = (random_matrix(kind, s, 0.02, generator) for s in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)))
    x = torch.randn(1, HIDDEN, dtype=torch.bfloat16, device="cuda")
    size = sum(tensor.nbytes for matrix in (gate_up, down) for tensor in matrix.row_tensors.values())
    return size / seconds(lambda: ops.linear(ops.gated_linear(x, gate_up, "gelu_tanh"), down))


def main(names):
    ops = TritonOps(GpuInfo.of(torch.device("cuda")))
    source, target = torch.empty(2, 2**28, dtype=torch.int32, device="cuda")
    # In a graph, `copy_` would go to the copy engines, which are slower than a kernel.
    copy = 2 * source.nbytes / seconds(lambda: torch.bitwise_not(source, out=target))
    print(f"copy     {copy / 1e12:.2f} TB/s")
    for name in names:
        rate = mlp_bandwidth(ops, QUANTIZED[name])
        print(f"{name:8} {rate / 1e12:.2f} TB/s  {rate / copy:.0%}")


if __name__ == "__main__":
    main(sys.argv[1:] or QUANTIZED)
