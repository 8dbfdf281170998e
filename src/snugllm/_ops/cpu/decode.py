"""Calls decode.c. PyTorch could only attend to a copy of the context, unpacked in several passes."""

import ctypes
from ctypes import c_int64, c_void_p
from functools import cache
from typing import get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snugllm._config.cache_formats import SINK_TOKENS, CacheFormat, Code
from snugllm._ops.batch import InputBatch
from snugllm._ops.layer_cache import LayerCache
from snugllm._ops.reference.codec import FLOAT_CODES


class _Side(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("codes", "scales")),
        *((name, c_int64) for name in ("slab", "head", "token", "scale_slab", "scale_head", "dims")),
    )


class _Cache(ctypes.Structure):
    floats: Tensor | None  # keeps alive what `float_of_code` points at
    _fields_ = (
        *((name, _Side) for name in ("keys", "values")),
        *((name, c_void_p) for name in ("table", "float_of_code", "precise")),
        *((name, c_int64) for name in ("columns", "slab_tokens", "window", "kv_heads", "code", "compact")),
        *((name, c_int64) for name in ("sink_tokens", "recent_tokens")),
    )


_descriptions: WeakKeyDictionary[LayerCache, _Cache] = WeakKeyDictionary()


class NativeBundle:
    """All the decode rows of a batch, as one `Bundle`."""

    def __init__(self, library: ctypes.CDLL, batch: InputBatch) -> None:
        self.rows = slice(batch.decode_rows)
        self._kernel, self._query_len = library.decode, batch.query_len
        self._slots, self._positions = batch.slots.contiguous(), batch.positions.contiguous()

    def attend(self, cache: LayerCache, queries: Tensor, scale: float) -> Tensor:
        wide = queries.float().contiguous()
        rows, heads, group, _ = wide.shape
        out = wide.new_empty(rows, heads, group, cache.group.value_dim)
        self._kernel(
            ctypes.addressof(_described(cache)), self._slots.data_ptr(), self._positions.data_ptr(), rows,
            self._query_len, wide.data_ptr(), group, scale, out.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        return out


def _described(cache: LayerCache) -> _Cache:
    if (known := _descriptions.get(cache)) is not None:
        return known
    group, fmt = cache.group, cache.group.format

    def side(codes: Tensor, scales: Tensor | None, dims: int) -> _Side:
        if scales is None:
            return _Side(codes.data_ptr(), None, *_byte_strides(codes)[:3], 0, 0, dims)
        return _Side(
            codes.data_ptr(), scales.data_ptr(), *_byte_strides(codes)[:3], *_byte_strides(scales)[:2], dims
        )

    floats = _float_of_code(fmt)
    described = _Cache(
        side(cache.keys, cache.key_scales, group.key_dim),
        side(cache.values, cache.value_scales, group.value_dim),
        cache.table.data_ptr(), None if floats is None else floats.data_ptr(),
        None if cache.precise is None else ctypes.addressof(_described(cache.precise)),
        cache.table.stride(0), group.slab_tokens, group.window or 0, group.kv_heads,
        get_args(Code).index(fmt.code), group.compact, SINK_TOKENS, fmt.recent_tokens,
    )  # fmt: skip
    described.floats = floats
    _descriptions[cache] = described
    return described


def _byte_strides(tensor: Tensor) -> list[int]:
    return [stride * tensor.element_size() for stride in tensor.stride()]


@cache
def _float_of_code(fmt: CacheFormat) -> Tensor | None:
    """The value of every code of a narrow float."""
    if fmt.bits == 32 or fmt.code not in FLOAT_CODES:
        return None
    codes = torch.arange(2**fmt.bits, device="cpu").to(torch.uint8 if fmt.bits == 8 else torch.int16)
    return codes.view(FLOAT_CODES[fmt.code]).float()
