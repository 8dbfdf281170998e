"""The figures behind /metrics, under vLLM's names."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from snugllm._engine.messages import EngineStats
from snugllm._frontend.engine_metrics import EngineMetric, Gauge, Vector, engine_metrics

_MILLISECONDS = (1, 2.5, 5, 7.5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 250, 500, 750)
_SECONDS = (1, 1.5, 2.5, 5, 7.5, 10, 15, 20, 30, 40, 60, 120, 240, 480, 960, 1920)
_TIMES = (*(ms / 1000 for ms in _MILLISECONDS), *_SECONDS)
_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_LABELS = ("engine", "model_name")


class Histogram:
    """The library's own takes a lock and walks its buckets, which is too slow to do for every token."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self, labels: Sequence[str]) -> Metric:
        family = HistogramMetricFamily(f"vllm:{self._name}", self._meaning, labels=_LABELS)
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum)
        return family


class Metrics:
    """One engine's. Each sequence counts as a request, as it does in the engine."""

    def __init__(
        self, model_name: str, cache_config: Mapping[str, str], stats: EngineStats, engine: int = 0
    ) -> None:
        self.stats = stats
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.first_token = Histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _TIMES
        )
        self.between_tokens = Histogram("inter_token_latency_seconds", "From a token to the next.", _TIMES)
        self.per_token = Histogram("request_time_per_output_token_seconds", "A request's mean gap.", _TIMES)
        self.whole = Histogram("e2e_request_latency_seconds", "From arrival to the last token.", _TIMES)
        self.queue = Histogram("request_queue_time_seconds", "Waiting to be scheduled.", _TIMES)
        self.prefill = Histogram("request_prefill_time_seconds", "From then to the first token.", _TIMES)
        self.decode = Histogram("request_decode_time_seconds", "From the first token to the last.", _TIMES)
        self.inference = Histogram("request_inference_time_seconds", "Prefill and decode.", _TIMES)
        self.prompt_tokens = Histogram("request_prompt_tokens", "Tokens in a prompt.", _COUNTS)
        self.output_tokens = Histogram("request_generation_tokens", "Tokens in an answer.", _COUNTS)
        self.longest_output = Histogram(
            "request_max_num_generation_tokens", "The longest of n answers.", _COUNTS
        )
        self.max_tokens = Histogram("request_params_max_tokens", "The max_tokens that applied.", _COUNTS)
        self._labels = (str(engine), model_name)
        self._cache_config = cache_config

    def collect(self) -> Iterator[Metric]:
        yield from map(_family, engine_metrics(self.stats, dict(zip(_LABELS, self._labels, strict=True))))

        finished = CounterMetricFamily(
            "vllm:request_success", "Requests that ended.", labels=(*_LABELS, "finished_reason")
        )
        for reason, count in self.finished.items():
            finished.add_metric((*self._labels, reason), count)
        yield finished

        config = GaugeMetricFamily(
            "vllm:cache_config_info", "The cache's settings.", labels=("engine", *self._cache_config)
        )
        config.add_metric((self._labels[0], *self._cache_config.values()), 1)
        yield config
        yield from (
            value.family(self._labels) for value in vars(self).values() if isinstance(value, Histogram)
        )


def _family(metric: EngineMetric) -> Metric:
    kind = GaugeMetricFamily if isinstance(metric, Gauge) else CounterMetricFamily
    labels = list(metric.labels.values())
    if isinstance(metric, Vector):
        family = kind(metric.name, metric.meaning, labels=(*metric.labels, "position"))
        for place, count in enumerate(metric.values):
            family.add_metric((*labels, str(place)), count)
    else:
        family = kind(metric.name, metric.meaning, labels=tuple(metric.labels))
        family.add_metric(labels, metric.value)
    return family


class _AllEngines(Collector):
    def __init__(self, engines: Sequence[Metrics]) -> None:
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        """Prometheus wants each name once, with the samples of all engines under it."""
        families: dict[str, Metric] = {}
        for family in (family for engine in self._engines for family in engine.collect()):
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
        yield from families.values()


def render(engines: Sequence[Metrics]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_AllEngines(engines))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
