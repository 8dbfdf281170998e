"""What a cache of a given size holds. `snugllm plan` and the start-up log print these same figures."""

from bisect import bisect_right
from dataclasses import dataclass

from snugllm._kv_cache.layout import CacheLayout


@dataclass(frozen=True)
class GroupCapacity:
    """What one group of layers costs."""

    layers: int
    window: int | None
    kv_cache_dtype: str
    compact_rows: bool
    bytes_per_token: int
    slab_tokens: int
    padding: float  # the share of each slab that holds nothing
    slabs_per_request: int
    precise_slabs_per_request: int  # further slabs, with 8-bit copies of the first and newest tokens

    def describe(self, with_format: bool = False) -> str:
        kind = "global layers" if self.window is None else f"sliding layers (window {self.window:,})"
        kind += f" in {self.kv_cache_dtype}" if with_format else ""
        precise = self.precise_slabs_per_request
        return (
            f"{self.layers} {kind}: {self.bytes_per_token:,} bytes per token"
            f"{' in compact rows' if self.compact_rows else ''}, "
            f"{self.slab_tokens:,} tokens per slab, {self.padding:.1%} padding"
            + (f", and {precise} slabs a request for the first and newest tokens in int8" if precise else "")
        )


@dataclass(frozen=True)
class Capacity:
    """One layout's figures, for one budget and one request length. `dataclasses.asdict` gives plain JSON."""

    kv_cache_dtype: str
    max_model_len: int
    slab_bytes: int
    slabs: int
    groups: tuple[GroupCapacity, ...]
    bytes_per_token: int  # over all groups; a sliding group pays only for its window
    padding: float  # the share of a full-length request's slabs that holds nothing
    bytes_per_request: int
    resident_requests: int  # full-length requests that fit at once

    def describe(self) -> list[str]:
        """A summary line, then a line for each group."""
        summary = (
            f"KV cache: {self.kv_cache_dtype}, {format_bytes(self.slabs * self.slab_bytes)} in "
            f"{self.slabs:,} slabs, {self.bytes_per_token:,} bytes per token, {self.padding:.1%} padding, "
            f"resident_requests {self.resident_requests} at {self.max_model_len:,} tokens each"
        )
        mixed = len({group.kv_cache_dtype for group in self.groups}) > 1
        return [summary, *(f"  {group.describe(mixed)}" for group in self.groups)]


def capacity(layout: CacheLayout, slabs: int, length: int) -> Capacity:
    """The figures for a pool of `slabs` (see `CacheLayout.slabs_in`) and requests of `length` tokens."""
    groups = tuple(
        GroupCapacity(
            layers=len(group.layers),
            window=group.window,
            kv_cache_dtype=group.format.name,
            compact_rows=group.compact,
            bytes_per_token=group.bytes_per_token,
            slab_tokens=group.slab_tokens,
            padding=layout.padding(group),
            slabs_per_request=group.peak_slabs(length),
            precise_slabs_per_request=sum(
                other.peak_slabs(length)
                for other in layout.groups
                if other.copies and other.layers == group.layers
            ),
        )
        for group in layout.main_groups
    )
    per_request = layout.slabs_per_request(length)
    return Capacity(
        kv_cache_dtype=layout.format_name,
        max_model_len=length,
        slab_bytes=layout.slab_bytes,
        slabs=slabs,
        groups=groups,
        bytes_per_token=sum(group.bytes_per_token for group in groups),
        padding=sum(layout.padding(group) * group.peak_slabs(length) for group in layout.groups)
        / per_request,
        bytes_per_request=per_request * layout.slab_bytes,
        resident_requests=layout.resident_requests(slabs, length),
    )


def describe_host_tier(layout: CacheLayout, slabs: int, length: int) -> str:
    return (
        f"Host tier: {format_bytes(slabs * layout.slab_bytes)} in {slabs:,} slabs, which keep "
        f"{slabs / layout.slabs_per_request(length):,.1f} evicted requests of {length:,} tokens"
    )


def budget_for(layout: CacheLayout, length: int, requests: int = 1) -> int:
    """The fewest bytes that hold this many requests of `length` tokens, and the null slab."""
    return (requests * layout.slabs_per_request(length) + 1) * layout.slab_bytes


def longest_request(layout: CacheLayout, slabs: int, limit: int) -> int:
    """The greatest length up to `limit` of which a pool of `slabs` holds one request, or 0."""
    return bisect_right(range(1, limit + 1), slabs - 1, key=layout.slabs_per_request)


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"
