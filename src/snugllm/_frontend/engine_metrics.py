"""An engine's counters and gauges under vLLM's names, for /metrics and for `LLM.get_metrics`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from snugllm._engine.messages import DraftStats, EngineStats

Labels = dict[str, str]


@dataclass
class Metric:
    name: str
    labels: Labels
    meaning: str = field(repr=False)


@dataclass
class Counter(Metric):
    """A total since start-up."""

    value: int


@dataclass
class Gauge(Metric):
    """A level at this moment."""

    value: float


@dataclass
class Vector(Metric):
    """A total for each position."""

    values: list[int]


EngineMetric = Counter | Gauge | Vector


def engine_metrics(stats: EngineStats, labels: Labels) -> Iterator[EngineMetric]:
    for name, meaning, level in (
        ("num_requests_running", "Requests in the batch.", stats.running),
        ("num_requests_waiting", "Requests in the queue.", stats.waiting),
        ("kv_cache_usage_perc", "The share held by requests, 0 to 1.", stats.slabs_held / stats.slabs_total),
    ):
        yield Gauge(f"vllm:{name}", labels, meaning, level)
    device_hits = stats.prefix_hit_tokens - stats.host_hit_tokens
    for name, meaning, total in (
        ("prompt_tokens", "Prompt tokens, cached ones included.", stats.prompt_tokens),
        ("prompt_tokens_cached", "Prompt tokens that were cached.", stats.prefix_hit_tokens),
        ("generation_tokens", "Generated tokens.", stats.generated_tokens),
        ("num_preemptions", "Requests sent back to the queue.", stats.preemptions),
        ("prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_queried_tokens),
        ("prefix_cache_hits", "Prompt tokens found on the device.", device_hits),
    ):
        yield Counter(f"vllm:{name}", labels, meaning, total)
    if stats.host_slabs_total:
        yield from _host_tier(stats, stats.prefix_queried_tokens - device_hits, labels)
    if stats.speculation:
        yield from _speculation(stats.speculation, labels)


def _host_tier(stats: EngineStats, queries: int, labels: Labels) -> Iterator[EngineMetric]:
    for name, meaning, total in (
        ("external_prefix_cache_queries", "Prompt tokens that the device lacked.", queries),
        ("external_prefix_cache_hits", "Those that the host tier supplied.", stats.host_hit_tokens),
        ("kv_offload_store_bytes", "Copied to the host tier.", stats.saved_slabs * stats.slab_bytes),
        ("kv_offload_load_bytes", "Copied back to the device.", stats.loaded_slabs * stats.slab_bytes),
    ):
        yield Counter(f"vllm:{name}", labels, meaning, total)
    used = stats.host_slabs_used / stats.host_slabs_total
    yield Gauge("snugllm:host_tier_usage_perc", labels, "The share filled, 0 to 1.", used)


def _speculation(drafts: DraftStats, labels: Labels) -> Iterator[EngineMetric]:
    for name, meaning, total in (
        ("drafts", "Steps of a request that had drafts.", drafts.drafts),
        ("draft_tokens", "Drafted tokens.", drafts.draft_tokens),
        ("accepted_tokens", "Drafted tokens that were right.", drafts.accepted_tokens),
    ):
        yield Counter(f"vllm:spec_decode_num_{name}", labels, meaning, total)
    by_place = list(drafts.accepted_by_place)
    yield Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels, "The same, by place.", by_place)
