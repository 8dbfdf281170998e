"""What attention knows of one layer: its views into the cache, and its norms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snugllm._config.model.spec import LayerSpec
from snugllm._kv_cache.layout import CacheLayout, GroupLayout

_CODE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's views into the pool. Codes of 8 bits and fewer appear as bytes.

    Rows are stored in a *basis* that suits their format. It is linear, so attention can work on the stored
    rows, once the queries are moved into it too:

        y = rotate(row / channel_scales)   # the rotation only if the format is `rotated`
        stored = y - (y . h) * h           # a reflection: the Householder vector h has length sqrt(2), or 0

    A basis must not change while the cache holds rows.
    """

    group: GroupLayout
    table: Tensor  # int32 [slots, columns]: the slab that holds each run of `slab_tokens` positions
    keys: Tensor  # [slabs, kv heads, slab tokens, row]
    values: Tensor
    key_scales: Tensor | None  # int32 [slabs, kv heads, slab tokens]; CacheFormat says what the bits mean
    value_scales: Tensor | None
    key_basis: Tensor | None = None  # float32 [kv heads, 2, row's dims]: the channel scales, then h
    value_basis: Tensor | None = None
    precise: "LayerCache | None" = None  # the copies of the sinks and the recent tokens, in this one's bases

    @staticmethod
    def of(pool: Tensor, layout: CacheLayout, layer: int, tables: Sequence[Tensor]) -> "LayerCache":
        """Cut a cache-writing layer's views from the pool, uint8 [slabs, slab bytes]. Tables are by group."""
        g, place = layout.locate(layer)
        cache, fmt = _views(pool, layout.groups[g], place, tables[g]), layout.groups[g].format
        if fmt.recent_tokens:
            g = layout.recent_group(layer)
            cache = replace(cache, precise=_views(pool, layout.groups[g], place, tables[g]))
        return cache.with_channel_scales(1.0, 1.0) if fmt.calibrated else cache

    @property
    def stores(self) -> tuple["LayerCache", ...]:
        """Each place to which a new row is written."""
        return (self,) if self.precise is None else (self, self.precise)

    def with_channel_scales(self, of_keys: Tensor | float, of_values: Tensor | float) -> "LayerCache":
        """The same rows in new bases, with no reflection. Scales broadcast to [kv heads, row's dims]."""

        def basis(scales: Tensor | float, dims: int) -> Tensor:
            result = self.keys.new_zeros((self.group.kv_heads, 2, dims), dtype=torch.float32)
            result[:, 0] = scales
            return result

        return replace(
            self,
            key_basis=basis(of_keys, self.group.key_dim),
            value_basis=basis(of_values, self.group.value_dim),
        )


def _views(pool: Tensor, group: GroupLayout, place: int, table: Tensor) -> LayerCache:
    fmt, tokens = group.format, group.slab_tokens

    def sides(plane: Tensor, key_bytes: int, dtype: torch.dtype) -> list[Tensor]:
        heads = torch.unflatten(plane, 1, (len(group.layers), group.kv_heads, -1))[:, place]
        parts = heads.tensor_split([tokens * key_bytes], dim=-1)
        return [torch.unflatten(part.view(dtype), -1, (tokens, -1)) for part in parts]

    codes_end, code_dtype = tokens * group.code_bytes_per_token, _CODE_DTYPES.get(fmt.code, torch.uint8)
    keys, values = sides(pool[:, :codes_end], fmt.code_bytes(group.key_dim), code_dtype)
    if not fmt.scaled:
        return LayerCache(group, table, keys, values, None, None)
    scales = sides(pool[:, codes_end : tokens * group.bytes_per_token], fmt.scale_bytes, torch.int32)
    return LayerCache(group, table, keys, values, scales[0][..., 0], scales[1][..., 0])


@dataclass(frozen=True)
class AttentionLayer:
    """What attention needs to know about a layer.

    Q, K and V are each normalised per head (where a weight is given, or `value_norm` is set), and then
    Q and K are turned by rope. In a KV-shared layer, `cache` and `key_norm` are those of its source.
    """

    spec: LayerSpec
    cache: LayerCache
    eps: float
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    value_norm: bool = False  # Gemma's norm with no weight
