"""Writes keys and values into slabs, and reads them back."""

from typing import NamedTuple

import torch
from torch import Tensor

from snugllm._ops.layer_cache import AttentionLayer, LayerCache
from snugllm._ops.reference.basis import from_stored, to_stored
from snugllm._ops.reference.codec import decode, encode
from snugllm._ops.reference.numerics import cast


class Locations(NamedTuple):
    """Where some tokens lie. The same locations serve every layer of a group."""

    slabs: Tensor
    offsets: Tensor

    @staticmethod
    def of(cache: LayerCache, slots: Tensor | int, positions: Tensor) -> "Locations":
        positions, tokens = positions.long(), cache.group.slab_tokens
        return Locations(cache.table[slots, positions // tokens].long(), positions % tokens)


class Addresses(NamedTuple):
    """For locations [sequences, tokens], where each head's row starts within a layer's views, in elements."""

    shape: tuple[int, int, int]  # sequences, kv heads, tokens
    keys: Tensor
    values: Tensor
    scales: Tensor | None

    @staticmethod
    def of(cache: LayerCache, locations: Locations) -> "Addresses":
        heads = torch.arange(cache.group.kv_heads, device=locations.slabs.device)[:, None]

        def within(plane: Tensor) -> Tensor:
            slab, head, token = plane.stride()[:3]
            return ((locations.slabs * slab + locations.offsets * token)[:, None] + heads * head).flatten()

        sequences, tokens = locations.slabs.shape
        scales = None if cache.key_scales is None else within(cache.key_scales)
        return Addresses((sequences, len(heads), tokens), within(cache.keys), within(cache.values), scales)


def write_rows(layer: AttentionLayer, locations: Locations, keys: Tensor, values: Tensor) -> None:
    """Store finished keys and values, [tokens, kv heads, head dim]."""
    cache, fmt = layer.cache, layer.cache.group.format
    for rows, basis, code_plane, scale_plane in (
        (stored_dims(layer, keys), cache.key_basis, cache.keys, cache.key_scales),
        (values, cache.value_basis, cache.values, cache.value_scales),
    ):
        if basis is not None or fmt.rotated:
            rows = to_stored(rows[:, :, None], fmt, basis)[:, :, 0]
        codes, scales = encode(rows, fmt)
        code_plane[locations.slabs, :, locations.offsets] = codes
        if scale_plane is not None and scales is not None:
            scale_plane[locations.slabs, :, locations.offsets] = scales


def stored_dims(layer: AttentionLayer, keys: Tensor) -> Tensor:
    """The dims of keys that the cache holds, or those of queries that meet them."""
    if not layer.cache.group.compact:
        return keys
    return torch.cat([keys[..., dims] for dims in turned_dims(layer)], dim=-1)


def gather_stored(cache: LayerCache, at: Addresses, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Both sides in the stored basis, [sequences, kv heads, tokens, dims]. No other row is read."""

    def side(code_plane: Tensor, starts: Tensor, scale_plane: Tensor | None) -> Tensor:
        codes = _take(code_plane, starts, code_plane.shape[-1]).view(*at.shape, -1)
        if scale_plane is None or at.scales is None:
            return decode(codes, None, cache.group.format, dtype)
        return decode(codes, _take(scale_plane, at.scales, 1).view(at.shape), cache.group.format, dtype)

    return side(cache.keys, at.keys, cache.key_scales), side(cache.values, at.values, cache.value_scales)


def gather_rows(layer: AttentionLayer, at: Addresses, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Whole keys and values in the model's basis, [sequences, kv heads, tokens, head dim]."""
    cache = layer.cache
    keys, values = gather_stored(cache, at, dtype)
    keys = from_stored(keys, cache.group.format, cache.key_basis)
    values = from_stored(values, cache.group.format, cache.value_basis)
    if cache.group.compact:
        turned = keys.chunk(2, dim=-1)
        keys = values.clone() if layer.key_norm is None else values * cast(layer.key_norm, dtype)
        for dims, part in zip(turned_dims(layer), turned, strict=True):
            keys[..., dims] = part
    return keys, values


def read_rows(
    layer: AttentionLayer, slot: int, start: int, end: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The keys and values at a slot's positions [start, end), as [tokens, kv heads, head dim]."""
    positions = torch.arange(start, end, device=layer.cache.table.device)[None]
    keys, values = gather_rows(
        layer, Addresses.of(layer.cache, Locations.of(layer.cache, slot, positions)), dtype
    )
    return keys[0].transpose(0, 1), values[0].transpose(0, 1)


def turned_dims(layer: AttentionLayer) -> tuple[slice, slice]:
    rope = layer.spec.rope
    return slice(rope.pairs), slice(rope.pair_distance, rope.pair_distance + rope.pairs)


def _take(plane: Tensor, starts: Tensor, width: int) -> Tensor:
    """Copy `width` elements from each start. One flat index is far faster than an index for each dim."""
    slabs, heads, tokens = plane.shape[:3]
    slab, head, token = plane.stride()[:3]
    last_start = (slabs - 1) * slab + (heads - 1) * head + (tokens - 1) * token
    return plane.as_strided((last_start + 1, width), (1, 1)).index_select(0, starts)
