"""Where every byte of the cache lives. The allocator, the kernels and the log all read this one plan.

A group is all cache-writing layers of one geometry, window and format. A slab holds consecutive tokens
for every layer of one group. All slabs have the same size, and groups differ in their tokens per slab,
so any free slab serves any group. Inside a slab, codes and scales lie in two planes:

    codes:  [layer][kv head][keys of all tokens | values of all tokens]
    scales: [layer][kv head][key scales of all tokens | value scales of all tokens]

Precise copies (see `CacheFormat`) are two more groups of the same layers. So they are shared, shed and found
again like any other rows. Between them they fill one table:

    column    | 0     | 1 | 2 | 3 | 4      | 5      |
              | sinks |   shed    | recent | recent |
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from snugllm._config.cache_formats import CacheFormat
from snugllm._config.model.spec import LayerSpec, ModelSpec
from snugllm._errors import ConfigError

NULL_SLAB = 0  # never allocated: padding rows write here
TOKEN_GRAIN = 16  # every slab holds a multiple of this many tokens
_SLAB_ALIGNMENT = 128
_ACCEPTED_PADDING = 0.02


@dataclass(frozen=True)
class GroupLayout:
    """The layers that share slabs, and how a slab is divided among them."""

    layers: tuple[int, ...]
    kv_heads: int
    key_dim: int  # below `value_dim` in the compact row, which stores only the dims of K that rope turns
    value_dim: int
    window: int | None
    format: CacheFormat
    slab_tokens: int = TOKEN_GRAIN
    copies: Literal["sinks", "recent"] | None = None  # which precise copies these are, if any

    @property
    def compact(self) -> bool:
        return self.key_dim < self.value_dim

    @property
    def code_bytes_per_token(self) -> int:
        return len(self.layers) * self.kv_heads * self.format.code_bytes(self.key_dim + self.value_dim)

    @property
    def bytes_per_token(self) -> int:
        return self.code_bytes_per_token + len(self.layers) * self.kv_heads * 2 * self.format.scale_bytes

    def slabs_for(self, tokens: int) -> int:
        """Slabs that cover positions [0, tokens)."""
        slabs = -(-tokens // self.slab_tokens)
        return min(slabs, 1) if self.copies == "sinks" else slabs

    def first_column(self, position: int) -> int:
        """The first slab that the token at `position` reads. Those before it lie wholly behind the window."""
        if self.window is None:
            return 0
        return max((position - self.window + 1) // self.slab_tokens, 1 if self.copies else 0)

    def peak_slabs(self, length: int, chunk: int = 1) -> int:
        """The most slabs held by a request that grows to `length` tokens, `chunk` at a time."""
        if self.window is None:
            return self.slabs_for(length)
        # The chunk and the window behind it may start anywhere in their first slab.
        return min(self.slabs_for(length) - self.first_column(0), self.slabs_for(self.window + chunk - 2) + 1)


@dataclass(frozen=True)
class CacheLayout:
    """All groups of a model, and the slab size they share."""

    groups: tuple[GroupLayout, ...]
    slab_bytes: int

    @property
    def main_groups(self) -> tuple[GroupLayout, ...]:
        """Those that hold every token: the first ones, before any precise copies."""
        return tuple(group for group in self.groups if not group.copies)

    @property
    def format_name(self) -> str:
        """The one format's name, or a summary such as sliding=int8,global=int4 or int4:28,bfloat16:2."""
        groups = self.main_groups
        formats = list(dict.fromkeys(group.format for group in groups))
        if len(formats) == 1:
            return formats[0].name
        kinds = {"global" if group.window is None else "sliding": group.format for group in groups}
        if len({(group.window is None, group.format) for group in groups}) == len(kinds):
            return ",".join(f"{kind}={kinds[kind].short_name}" for kind in ("sliding", "global"))
        layers = {fmt: sum(len(g.layers) for g in groups if g.format == fmt) for fmt in formats}
        return ",".join(f"{f.short_name}:{layers[f]}" for f in sorted(formats, key=lambda f: -layers[f]))

    def locate(self, layer: int) -> tuple[int, int]:
        """A cache-writing layer's main group, and its place among that group's layers."""
        return next(
            (g, group.layers.index(layer)) for g, group in enumerate(self.groups) if layer in group.layers
        )

    def recent_group(self, layer: int) -> int:
        """The group of a layer's recent copies."""
        return next(
            g for g, group in enumerate(self.groups) if group.copies == "recent" and layer in group.layers
        )

    def table_owner(self, g: int) -> int:
        """The group in whose table the kernels look for group g's slabs."""
        return self.recent_group(self.groups[g].layers[0]) if self.groups[g].copies else g

    def padding(self, group: GroupLayout) -> float:
        """The share of one of this group's slabs that holds nothing."""
        return (self.slab_bytes - group.slab_tokens * group.bytes_per_token) / self.slab_bytes

    def slabs_in(self, budget_bytes: int) -> int:
        """The size of a pool with this budget, the null slab included."""
        return budget_bytes // self.slab_bytes

    def slabs_per_request(self, length: int, chunk: int = 1) -> int:
        return sum(group.peak_slabs(length, chunk) for group in self.groups)

    def slabs_for_chunk(self, start: int, end: int) -> int:
        """What a request holds while it runs positions [start, end) in one step."""
        return sum(group.slabs_for(end) - group.first_column(start) for group in self.groups)

    def resident_requests(self, slabs: int, length: int) -> int:
        """How many requests of `length` tokens can decode at once in a pool of `slabs`."""
        return max(slabs - 1, 0) // self.slabs_per_request(length)


def plan_layout(
    spec: ModelSpec, formats: CacheFormat | Sequence[CacheFormat], compact_rows: bool = True
) -> CacheLayout:
    """Group the layers, then pick the smallest slab that every group fills almost exactly.

    Takes one format, or one for each layer.
    """
    members: dict[GroupLayout, list[int]] = {}
    for index, layer in enumerate(spec.layers):
        if layer.kv_source is None:
            fmt = formats if isinstance(formats, CacheFormat) else formats[index]
            members.setdefault(_geometry(layer, fmt, compact_rows), []).append(index)
    groups = [replace(geometry, layers=tuple(layers)) for geometry, layers in members.items()]
    groups += [copies for group in groups for copies in _precise_copies(group)]

    def worst_padding(layout: CacheLayout) -> float:
        return max(_ACCEPTED_PADDING, *map(layout.padding, layout.main_groups))

    layouts = (_fill_slab(groups, grains * TOKEN_GRAIN) for grains in range(1, 9))
    return min((layout for layout in layouts if all(g.slab_tokens for g in layout.groups)), key=worst_padding)


def _precise_copies(group: GroupLayout) -> list[GroupLayout]:
    fmt = group.format
    if not fmt.recent_tokens:
        return []
    return [
        replace(group, format=fmt.precise, window=fmt.recent_tokens, copies="recent"),
        replace(group, format=fmt.precise, window=None, copies="sinks"),
    ]


def _geometry(layer: LayerSpec, fmt: CacheFormat, compact_rows: bool) -> GroupLayout:
    if layer.head_dim % 16:
        raise ConfigError(
            f"Head size {layer.head_dim} is not supported. Use a model whose heads are a multiple of 16."
        )
    if layer.head_dim % fmt.dim_grain:
        raise ConfigError(
            f"{fmt.name} needs heads of a multiple of {fmt.dim_grain} dims, and this model's have "
            f"{layer.head_dim}. Use another kv_cache_dtype, such as int4_recent_int8."
        )
    turned = 2 * layer.rope.pairs
    compact = compact_rows and layer.k_eq_v and turned > 0 and turned % fmt.dim_grain == 0
    return GroupLayout(
        (), layer.kv_heads, turned if compact else layer.head_dim, layer.head_dim, layer.window, fmt
    )


def _fill_slab(groups: list[GroupLayout], heaviest_tokens: int) -> CacheLayout:
    """Size a slab for the heaviest main group, and give each other the token count closest to it.

    Precise copies take few slabs, so they have no say: they get as many tokens as fit, which may be none.
    """
    main = [group for group in groups if not group.copies]
    target = heaviest_tokens * max(group.bytes_per_token for group in main)
    filled = [
        replace(g, slab_tokens=round(target / g.bytes_per_token / TOKEN_GRAIN) * TOKEN_GRAIN) for g in main
    ]
    used = max(group.slab_tokens * group.bytes_per_token for group in filled)
    for group in groups[len(main) :]:
        filled.append(replace(group, slab_tokens=used // group.bytes_per_token // TOKEN_GRAIN * TOKEN_GRAIN))
    return CacheLayout(tuple(filled), -(-used // _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT)
