"""The host tier's figures mean what vLLM's of the same names do."""

from prometheus_client.parser import text_string_to_metric_families

from snugllm._engine.messages import EngineStats
from snugllm._server.metrics import Metrics, render


def test_hits_are_split_between_the_device_and_the_host():
    tier = {"saved_slabs": 7, "loaded_slabs": 3, "host_slabs_used": 5, "host_slabs_total": 20}
    stats = EngineStats(0, 0, 0, 1, 1000, 0, 0, 1000, 900, host_hit_tokens=600, slab_bytes=10, **tier)
    families = text_string_to_metric_families(render([Metrics("model", {}, stats)]).decode())
    expected = {
        "vllm:prompt_tokens_cached_total": 900,
        "vllm:prefix_cache_queries_total": 1000,
        "vllm:prefix_cache_hits_total": 300,
        "vllm:external_prefix_cache_queries_total": 700,
        "vllm:external_prefix_cache_hits_total": 600,
        "vllm:kv_offload_store_bytes_total": 70,
        "vllm:kv_offload_load_bytes_total": 30,
        "snugllm:host_tier_usage_perc": 0.25,
    }
    assert {s.name: s.value for family in families for s in family.samples if s.name in expected} == expected
