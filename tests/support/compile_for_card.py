"""Compiles a sample of every kernel for a GPU that is not there, and prints the shared memory each needs.

    python -m support.compile_for_card CAPABILITY SHARED_MEMORY VARIANT

This is a program of its own because Triton either interprets or compiles, for the life of a process.
"""

import json
import re
import sys
from dataclasses import replace

import torch

from snugllm._config.gguf.tensor_types import QUANTIZED
from snugllm._ops.expert_buffer import ExpertLayout
from snugllm._ops.gpu import experts, routing
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.ops import TritonOps
from snugllm._ops.interface import Experts, LowRank, SideBranch
from snugllm._ops.packed import PackedMatrix
from snugllm._runner.masks import DeviceMasks
from snugllm._runner.precompile import sample_once
from snugllm._runner.sampling.sampler import Sampler
from snugllm._weights.gguf.blocks import repack
from support.kernel_rig import Rig, layer_spec
from support.offline_compile import compiling_for

# Each GPU takes one of these. The widest rows need the most shared memory, so every GPU also gets those.
VARIANTS = [
    (layer_spec(256, 32, 16, window=1024), "int8_per_token_head"),
    (layer_spec(512, 32, 4, k_eq_v=True), "fp8_per_token_head"),
    (layer_spec(96, 32, 32), "int3_recent_int8"),
]
WIDEST = layer_spec(512, 8, 1, pairs=64), "float16"


def attend(ops, spec, fmt, dtype, with_drafts=False):
    rig = Rig(spec, fmt, 2, 32, dtype)
    mixed = rig.batch([(0, 5, 1), (1, 0, 20)])
    drafts = replace(rig.batch([(0, 5, 5)]), chunks=(), query_len=5)
    for batch in [mixed, drafts] if with_drafts else [mixed]:
        ops.attend(rig.layer, batch, rig.rope(ops, batch), *rig.projections(batch))


def launch_everything(gpu, variant):
    dtype = torch.bfloat16 if gpu.capability >= 80 else torch.float16
    ops = TritonOps(gpu, cuda=True)

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    attend(ops, *VARIANTS[variant], dtype, with_drafts=gpu.hopper)
    attend(ops, *WIDEST, dtype)
    if gpu.hopper:  # unpack.cu
        attend(ops, VARIANTS[0][0], "int3_recent_int8", dtype)
    attend(TritonOps(gpu, cuda=False), *WIDEST, dtype)
    row, weight = empty(1, 2816), empty(2816)
    ops.add_norm(row, row, 1e-6, next_norm=weight, side=SideBranch(empty(1, 8, 2816), weight, weight))
    ops.gated_linear(row, empty(64, 2816), "gelu_tanh")
    rows, low_rank = (64, 1, 16)[variant], LowRank(empty(2, 4, 32, 2816), empty(4, 32, 256), (128, 128))
    adapters = empty(rows, dtype=torch.int32)
    ops.expand(
        empty(rows, 256), ops.shrink(empty(rows, 2816), low_rank, adapters), low_rank, adapters, "silu"
    )
    ops.argmax(empty(1, 501, 64))
    if gpu.capability == 75:  # they take seconds to compile, and use nothing that later GPUs lack
        masks = DeviceMasks(1, 262_144, torch.device("cpu"))
        sample_once(Sampler(1, 262_144, 30.0, masks.table, ops), empty(1, 262_144))
    routed = Experts(empty(4), empty(4, 128, 2816), empty(4, 2816, 64), 2)
    rows = (2, 64, 512)[variant]
    experts.run_experts(
        gpu, True, empty(rows, 2816), routing.route(gpu, empty(rows, 4), routed), routed, "silu"
    )
    kind = QUANTIZED["IQ3_S" if gpu.hopper else ("Q4_K", "Q6_K", "IQ3_S")[variant]]
    from_gguf = repack(torch.zeros(64, 11 * kind.stored_bytes, dtype=torch.uint8), kind)
    for rows in 1, 4096:
        ops.linear(empty(rows, 2816), from_gguf)
    layout = ExpertLayout(routed.gate_up, routed.down)
    host = layout.views(empty(4 * layout.expert_bytes, dtype=torch.uint8), 4)
    offloaded = replace(routed, gate_up=host.gate_up, down=host.down, in_host=host.data)
    ops.cache_experts([offloaded], 3, 1)
    for count in 1, 2:  # from the slots, and from the staging buffer
        ops.expert_cache.run(routing.route(gpu, empty(count, 4), routed), offloaded, lambda *_: None)
    codes, row_scales = empty(64, 704, dtype=torch.int32), empty(64, dtype=torch.float32)
    w8a8 = PackedMatrix("e4m3" if gpu.capability >= 89 else "uint8", codes, row_scales=row_scales)
    ops.linear(empty(256, 2816), replace(w8a8, eight_bit_inputs=True))
    if gpu.capability >= 90:  # a drafter's
        ops.linear(row, replace(w8a8, code="uint8"))
    if gpu.hopper:
        large = PackedMatrix("uint4", empty(4096, 2048, dtype=torch.int32), 32, empty(4096, 512))
        ops.linear(empty(5, 16384), large)
    groups = empty(64, 88), empty(64, 88, dtype=torch.uint8)
    ops.linear(
        empty((1, 16, 64)[variant], 2816),
        PackedMatrix("uint4", empty(64, 352, dtype=torch.int32), 32, *groups),
    )


if __name__ == "__main__":
    capability, shared_memory, variant = map(int, sys.argv[1:])
    gpu = GpuInfo(capability, 68, shared_memory)
    with compiling_for(gpu) as precompilation:
        launch_everything(gpu, variant)
    needs = [(kernel.name, kernel.metadata.shared) for kernel in precompilation.triton_kernels]
    for source, _ in (build.args for build in precompilation.other_builds):
        shared_bytes = int(found[1]) if (found := re.search(r"SHARED_BYTES = (\d+)", source)) else 0
        needs.append((re.search(r"\nKERNEL.*\n(\w+)\(", source)[1], shared_bytes))
    print(json.dumps(needs))
