"""Rows to 32-bit words and back, as `CacheFormat` describes."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.typing import DTypeLike

from snugllm._config.cache_formats import COVERS, MIN_SCALE, CacheFormat
from snugllm._jax.programs import product
from snugllm._ops.reference import basis

_FLOAT_CODES = {
    "float32": jnp.float32,
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
}
_HIGH_HALF = np.uint32(0xFFFF0000)  # the bits of a float32 that make a bfloat16


def rotate(rows: Array, fmt: CacheFormat, *, back: bool = False) -> Array:
    if not fmt.rotated:
        return rows
    matrix = basis.rotate(torch.eye(rows.shape[-1]), fmt, back=back).numpy()
    return product("...i,ij->...j", rows, jnp.asarray(matrix))


def encode(rows: Array, fmt: CacheFormat) -> tuple[Array, Array | None]:
    """Float32 [..., width] to words of codes, and a word of scales [..., 1] where the format has one."""
    scales = None
    if fmt.code in _FLOAT_CODES:
        largest = float(jnp.finfo(_FLOAT_CODES[fmt.code]).max)  # type: ignore[no-untyped-call, unused-ignore]
        if fmt.scaled:
            scale = jnp.maximum(jnp.abs(rows).max(-1, keepdims=True) / largest, MIN_SCALE)
            rows, scales = rows / scale, _bits(scale)
        codes = rows.clip(-largest, largest).astype(_FLOAT_CODES[fmt.code])
        return _bits(codes if fmt.bits == 32 else codes.reshape(*rows.shape[:-1], -1, 32 // fmt.bits)), scales
    codes, step, low = _fit_int4(rows) if fmt.bits == 4 else _fit_int8(rows)
    places = _places(fmt)
    words = (codes.astype(jnp.uint32).reshape(*rows.shape[:-1], -1, len(places)) << places).sum(-1)
    return words, _bits(step) >> 16 | _bits(low) & _HIGH_HALF


def decode(words: Array, scales: Array | None, fmt: CacheFormat, dtype: DTypeLike) -> Array:
    """The rows that the words stand for, still rotated."""
    shape = *words.shape[:-1], -1
    rows: Array
    if fmt.code in _FLOAT_CODES:
        rows = lax.bitcast_convert_type(words, _FLOAT_CODES[fmt.code]).reshape(shape)
        if scales is not None:
            rows = rows.astype(jnp.float32) * _float(scales)
    else:
        assert scales is not None
        codes = (words[..., None] >> _places(fmt) & 2**fmt.bits - 1).reshape(shape).astype(jnp.float32)
        rows = codes * _float(scales << 16) + _float(scales & _HIGH_HALF)
    return rows.astype(dtype)


def _fit_int8(rows: Array) -> tuple[Array, Array, Array]:
    low = -_round_up_to_bfloat16(-rows.min(-1, keepdims=True))
    step = _round_up_to_bfloat16(jnp.maximum((rows.max(-1, keepdims=True) - low) / 255, MIN_SCALE))
    return ((rows - low) / step).round().clip(0, 255), step, low


def _fit_int4(rows: Array) -> tuple[Array, Array, Array]:
    least = rows.min(-1, keepdims=True)
    extent = rows.max(-1, keepdims=True) - least
    unit = jnp.maximum(extent * (COVERS[4] / 15), MIN_SCALE)
    exact = (rows - least - extent * (1 - COVERS[4]) / 2) / unit
    codes = exact.round().clip(0, 15)
    exact -= exact.mean(-1, keepdims=True)
    gain = ((exact * exact).sum(-1, keepdims=True) + 1) / ((exact * codes).sum(-1, keepdims=True) + 1)
    step = _round_to_bfloat16(unit * gain)
    return codes, step, _round_to_bfloat16((rows - codes * step).mean(-1, keepdims=True))


def _round_to_bfloat16(x: Array) -> Array:
    """XLA is free to drop a cast there and back."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _round_up_to_bfloat16(x: Array) -> Array:
    return _float(jnp.where(x > 0, _bits(x) + 0xFFFF, _bits(x)) & _HIGH_HALF)


def _places(fmt: CacheFormat) -> Array:
    return jnp.arange(0, 32, fmt.bits, dtype=jnp.uint32)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
