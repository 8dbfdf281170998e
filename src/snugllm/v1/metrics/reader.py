"""What `LLM.get_metrics` returns."""

from snugllm._frontend.engine_metrics import Counter, Gauge, Metric, Vector

__all__ = ["Counter", "Gauge", "Metric", "Vector"]
