"""Shapes and launches the CUDA C++ flash kernels: hopper.cu or compact.cu on Hopper, and turing.cu."""

from pathlib import Path

import torch
from torch import Tensor

from snugllm._config.model.spec import LayerSpec
from snugllm._kv_cache.layout import TOKEN_GRAIN
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.cache_rows import operand_dtype
from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv
from snugllm._ops.gpu.prefill.scratch import ChunkQueries, DevicePass
from snugllm._ops.gpu.tensor_map import NO_MAP, TensorMap
from snugllm._ops.layer_cache import AttentionLayer, LayerCache

_HOPPER_FILES = "hopper.cuh", "../packed/wgmma.cuh", "softmax.cu", "ring.cu"
_COMPACT_SHAPE = 512, 64, 256  # Gemma 4's global heads: their dims, rope's pairs, and the distance in a pair
_PANEL_BYTES = 8192
_VALUE_PANELS = 4  # what the registers hold. A wider head is split, and each part scores all of K
_BARRIER_BYTES = 1024


def _panels_and_parts(spec: LayerSpec) -> tuple[int, int]:
    panels = cdiv(spec.head_dim, 64)
    return panels, cdiv(panels, _VALUE_PANELS)


def _ring(gpu: GpuInfo, slot_panels: int, other_bytes: int) -> dict[str, int]:
    """Hopper's ring takes all the shared memory that is left."""
    slots = (gpu.shared_memory - _BARRIER_BYTES - other_bytes) // (slot_panels * _PANEL_BYTES)
    shared_bytes = slots * slot_panels * _PANEL_BYTES + other_bytes + _BARRIER_BYTES
    return {"SLOT_PANELS": slot_panels, "SLOTS": slots, "SHARED_BYTES": shared_bytes}


def _is_matrix(cache: LayerCache) -> bool:
    """Whether the pool is whole rows of 16-bit floats. With 64 dims or more, 256 GiB is under 2^31 rows."""
    group, dim = cache.group, cache.group.value_dim
    return group.format.bits == 16 and not group.compact and dim >= 64 and cache.keys.stride(0) % dim == 0


def _cache_rows(cache: LayerCache) -> tuple[nvrtc.Argument, ...]:
    """The table, and the pool from this layer's first key on as one matrix of rows."""
    slabs, heads, tokens, dim = cache.keys.shape
    slab_rows = cache.keys.stride(0) // dim
    height = (slabs - 1) * slab_rows + heads * 2 * tokens
    matrix = TensorMap(cache.keys.data_ptr(), height, dim, TOKEN_GRAIN, 64, swizzled=True)
    return cache.table, cache.table.stride(0), slab_rows, matrix


class CudaPrefill:
    """The GPU's CUDA kernel, compiled for one geometry."""

    @staticmethod
    def supports(gpu: GpuInfo, spec: LayerSpec) -> bool:
        panels, parts = _panels_and_parts(spec)
        return gpu.capability in (75, 90) and parts <= 2 and panels % parts == 0

    def __init__(self, gpu: GpuInfo, layer: AttentionLayer, results: torch.dtype) -> None:
        spec, group = layer.spec, layer.cache.group
        self._gpu, self._spec = gpu, spec
        panels, self._parts = _panels_and_parts(spec)
        shape = spec.head_dim, spec.rope.pairs, spec.rope.pair_distance
        self.compact = gpu.hopper and group.compact and shape == _COMPACT_SHAPE
        self.takes_raw_queries = self.reads_in_place = False
        # Prefill runs at the card's power limit, and products of bfloat16 draw less than those of float16.
        # Keys need their bits, since the softmax magnifies a score's error. A compact row's V is also a key.
        self.bfloat_values = (
            gpu.hopper and results == torch.bfloat16 and group.format.bits < 16 and not group.compact
        )
        if self.compact:
            self.item_queries, threads, files = 64, 512, [*_HOPPER_FILES, "compact.cu"]
            constants = _ring(gpu, 2, 5 * _PANEL_BYTES + 2048)
        elif gpu.hopper:
            self.item_queries, threads = 128, 384
            files = [*_HOPPER_FILES, "../tensor_map.cuh", "queries.cu", "tile.cu", "panels.cu", "hopper.cu"]
            # Both parts of a wide head read all its keys, which is more than one warp can ask for in time.
            self.reads_in_place = self._parts == 1 and _is_matrix(layer.cache)
            turns_all = 2 * spec.rope.pairs == spec.head_dim
            self.takes_raw_queries = turns_all and self._parts == 1 and not group.compact
            stages = 2 if self._parts == 1 else 1
            stage_bytes = 2 * panels * _PANEL_BYTES + 1024
            constants = _ring(gpu, 1 if panels // self._parts % 2 else 2, stages * stage_bytes)
            constants |= {
                "STAGES": stages,
                "IN_PLACE": self.reads_in_place,
                "GRAIN": TOKEN_GRAIN,
                "SLAB_TOKENS": group.slab_tokens,
                "RAW": self.takes_raw_queries,
                "NORM": self.takes_raw_queries and layer.query_norm is not None,
            }
        else:
            self.item_queries, threads, files = 64, 128, ["softmax.cu", "turing.cu"]
            constants = {"SHARED_BYTES": 2 * _PANEL_BYTES}
        bfloat = operand_dtype(group) == torch.bfloat16
        constants |= {
            "BFLOAT": bfloat,
            "BFLOAT_VALUES": bfloat or self.bfloat_values,
            "BFLOAT_OUT": results == torch.bfloat16,
            "DIM": spec.head_dim,
            "Q_HEADS": spec.q_heads,
            "GROUP": spec.q_heads // spec.kv_heads,
            "WINDOW": spec.window or 0,
            "PARTS": self._parts,
            "QUERIES": self.item_queries,
        }
        source = nvrtc.source_of([Path(__file__).parent / name for name in files], constants)
        self._kernel = nvrtc.CudaKernel(gpu, source, "attend_items", threads, constants["SHARED_BYTES"])

    def __call__(
        self, queries: ChunkQueries, rows: Tensor, carry: Tensor | None, work: DevicePass, out: Tensor
    ) -> None:
        """`rows` is the scratch memory, or the cache's keys if the kernel `reads_in_place`."""
        jobs = len(work.items) * len(work.heads) * self._parts
        blocks = jobs // self._parts if self.compact else jobs
        if self._gpu.hopper:
            blocks = min(blocks, self._gpu.multiprocessors)
        layer = queries.layer
        staging = queries.heads.stride(0), layer.query_norm, queries.rope, layer.eps
        in_place = work.tiles, *(_cache_rows(layer.cache) if self.reads_in_place else (None, 0, 0, NO_MAP))
        self._kernel(
            blocks, queries.heads, rows, work.items, work.lookahead, out, carry, work.heads.start,
            len(work.heads), len(work.tiles), jobs, self._spec.score_scale * LOG2_E,
            *((*staging, *in_place) if self._gpu.hopper and not self.compact else ()),
        )  # fmt: skip
