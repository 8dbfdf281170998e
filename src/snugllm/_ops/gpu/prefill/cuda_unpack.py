"""Shapes and launches unpack.cu."""

from pathlib import Path

from torch import Tensor

from snugllm._config.cache_formats import SINK_TOKENS
from snugllm._kv_cache.layout import GroupLayout
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.prefill.passes import TILE
from snugllm._ops.gpu.prefill.scratch import DevicePass
from snugllm._ops.layer_cache import AttentionLayer, LayerCache

_FILES = "hopper.cuh", "../rotation.cu", "tile.cu", "unpack.cu"
_WARPS = 4


def _store(cache: LayerCache) -> tuple[nvrtc.Argument, ...]:
    return (cache.keys, cache.key_scales, cache.table), cache.table.stride(0), cache.group.slab_tokens


class CudaUnpack:
    """The kernel for one format."""

    @staticmethod
    def supports(gpu: GpuInfo, group: GroupLayout) -> bool:
        return gpu.hopper and group.format.calibrated and group.key_dim == group.value_dim == 256

    def __init__(self, gpu: GpuInfo, group: GroupLayout, bfloat_values: bool) -> None:
        constants = {
            "BFLOAT_VALUES": bfloat_values,
            "TILE": TILE,
            "WARPS": _WARPS,
            "BITS": group.format.bits,
            "ROTATED": group.format.rotated,
            "RECENT": group.format.recent_tokens,
            "SINK_TOKENS": SINK_TOKENS,
        }
        source = nvrtc.source_of([Path(__file__).parent / name for name in _FILES], constants)
        self._kernel = nvrtc.CudaKernel(gpu, source, "unpack_tiles", 32 * _WARPS, 0)

    def __call__(self, layer: AttentionLayer, work: DevicePass, scratch: Tensor) -> None:
        cache = layer.cache
        self._kernel(
            2 * len(work.tiles) * len(work.heads), work.tiles, scratch, cache.key_basis, cache.value_basis,
            work.heads.start, len(work.tiles), cache.keys.stride(0), *_store(cache),
            *_store(cache.precise or cache),
        )  # fmt: skip
