"""Writes keys and values into slabs, and reads them back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm._config.cache_formats import SINK_TOKENS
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


class Context(NamedTuple):
    """The tokens [sequences, tokens] that some queries read."""

    main: Addresses
    precise: tuple[Tensor, Addresses] | None  # which of them are read from their precise copies, and where

    @staticmethod
    def of(cache: LayerCache, slots: Tensor | int, positions: Tensor, own: Tensor | int) -> "Context":
        """`own` is the position of each sequence's first query."""
        main = Addresses.of(cache, Locations.of(cache, slots, positions))
        if cache.precise is None:
            return Context(main, None)
        chosen = (positions < SINK_TOKENS) | (positions > own - cache.group.format.recent_tokens)
        slots = torch.as_tensor(slots, device=positions.device).expand_as(positions)
        copies = Locations.of(cache.precise, slots[chosen][None], positions[chosen][None])
        return Context(main, (chosen, Addresses.of(cache.precise, copies)))


def write_rows(layer: AttentionLayer, locations: Sequence[Locations], keys: Tensor, values: Tensor) -> None:
    """Store finished keys and values, [tokens, kv heads, head dim], at a location in each of the stores."""
    cache, fmt = layer.cache, layer.cache.group.format
    sides = [stored_dims(layer, keys), values]
    for side, basis in enumerate((cache.key_basis, cache.value_basis)):
        if basis is not None or fmt.rotated:
            sides[side] = to_stored(sides[side][:, :, None], fmt, basis)[:, :, 0]
    for store, at in zip(cache.stores, locations, strict=True):
        planes = (store.keys, store.key_scales), (store.values, store.value_scales)
        for rows, (code_plane, scale_plane) in zip(sides, planes, strict=True):
            codes, scales = encode(rows, store.group.format)
            code_plane[at.slabs, :, at.offsets] = codes
            if scale_plane is not None and scales is not None:
                scale_plane[at.slabs, :, at.offsets] = scales


def stored_dims(layer: AttentionLayer, keys: Tensor) -> Tensor:
    """The dims of keys that the cache holds, or those of queries that meet them."""
    if not layer.cache.group.compact:
        return keys
    return torch.cat([keys[..., dims] for dims in turned_dims(layer)], dim=-1)


def gather_stored(cache: LayerCache, context: Context, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Both sides in the stored basis, [sequences, kv heads, tokens, dims]. No other token is read."""
    sides = _gather(cache, context.main, dtype)
    if cache.precise is not None and context.precise is not None:
        chosen, at = context.precise
        for rows, copies in zip(sides, _gather(cache.precise, at, dtype), strict=True):
            rows.transpose(1, 2)[chosen] = copies[0].transpose(0, 1)
    return sides


def _gather(cache: LayerCache, at: Addresses, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    def side(code_plane: Tensor, starts: Tensor, scale_plane: Tensor | None) -> Tensor:
        codes = _take(code_plane, starts, code_plane.shape[-1]).view(*at.shape, code_plane.shape[-1])
        if scale_plane is None or at.scales is None:
            return decode(codes, None, cache.group.format, dtype)
        return decode(codes, _take(scale_plane, at.scales, 1).view(at.shape), cache.group.format, dtype)

    return side(cache.keys, at.keys, cache.key_scales), side(cache.values, at.values, cache.value_scales)


def gather_rows(layer: AttentionLayer, context: Context, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Whole keys and values in the model's basis, [sequences, kv heads, tokens, head dim]."""
    cache = layer.cache
    keys, values = gather_stored(cache, context, dtype)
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
    """What a slot's position `end - 1` reads at [start, end), as [tokens, kv heads, head dim]."""
    positions = torch.arange(start, end, device=layer.cache.table.device)[None]
    keys, values = gather_rows(layer, Context.of(layer.cache, slot, positions, end - 1), dtype)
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
