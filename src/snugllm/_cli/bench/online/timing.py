"""Times one streamed request, and sums many up under vLLM's keys."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from snugllm._cli.bench.online.connection import RefusedError, Remote
from snugllm._cli.bench.online.load import Load


@dataclass
class Timing:
    """In seconds."""

    prompt_len: int
    start: float = field(default_factory=perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of each chunk, which may hold several tokens
    output_len: int = 0
    text: str = ""
    error: str = ""

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.start if self.arrivals else 0.0

    @property
    def e2el(self) -> float:
        return self.arrivals[-1] - self.start if self.arrivals else 0.0

    @property
    def tpot(self) -> float:
        return (self.e2el - self.ttft) / max(self.output_len - 1, 1)

    @property
    def itl(self) -> list[float]:
        return list(map(float, np.diff(self.arrivals)))

    def take(self, chunk: Mapping[str, Any]) -> None:
        if "error" in chunk:
            raise RefusedError(f"The stream ended in an error: {chunk['error']!r:.400}")
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            # A chat's opening chunk may come before any token does.
            if [key for key in delta if delta[key]] != ["role"]:
                self.arrivals.append(perf_counter())
            self.text += choice.get("text") or delta.get("content") or ""
        if usage := chunk.get("usage"):
            self.prompt_len, self.output_len = usage["prompt_tokens"], usage["completion_tokens"]


async def timed(remote: Remote, path: str, body: Mapping[str, Any], prompt_len: int) -> Timing:
    timing, is_done = Timing(prompt_len), False
    try:
        async with aclosing(remote.lines(path, body)) as lines:
            async for line in lines:
                if line.startswith(b"data:") and not (is_done := line[5:].strip() == b"[DONE]"):
                    timing.take(json.loads(line[5:]))
        if not (is_done and timing.arrivals):
            raise RefusedError("The reply was no whole stream of tokens.")
        timing.output_len = timing.output_len or len(timing.arrivals)  # from a server that reports no usage
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        timing.error, timing.output_len = str(error) or type(error).__name__, 0
    return timing


def summary(load: Load, timings: Sequence[Timing], seconds: float) -> dict[str, Any]:
    done = [timing for timing in timings if not timing.error]
    read, written = sum(t.prompt_len for t in done), sum(t.output_len for t in done)
    bounds = load.bounds
    good = sum(all(getattr(t, name) <= most for name, most in bounds.items()) for t in done)
    figures = {
        "duration": seconds,
        "completed": len(done),
        "failed": len(timings) - len(done),
        "total_input_tokens": read,
        "total_output_tokens": written,
        "request_throughput": len(done) / seconds,
        "request_goodput": good / seconds if bounds else None,
        "output_throughput": written / seconds,
        "total_token_throughput": (read + written) / seconds,
        **_peaks(done),
    }
    values = {
        "ttft": [t.ttft for t in done],
        "tpot": [t.tpot for t in done if t.output_len > 1],
        "itl": [gap for t in done for gap in t.itl],
        "e2el": [t.e2el for t in done],
    }
    for name in load.metrics:
        times = 1000 * np.array(values[name] or [0.0])
        measures = {"mean": times.mean(), "median": np.median(times), "std": times.std()}
        measures |= {f"p{rank:g}": np.percentile(times, rank) for rank in load.percentiles}
        figures |= {f"{measure}_{name}_ms": float(value) for measure, value in measures.items()}
    return figures


def details(timings: Sequence[Timing]) -> dict[str, list[Any]]:
    names = {"input_lens": "prompt_len", "output_lens": "output_len", "ttfts": "ttft", "itls": "itl"}
    names |= {"latencies": "e2el", "start_times": "start", "generated_texts": "text", "errors": "error"}
    return {key: [getattr(timing, name) for timing in timings] for key, name in names.items()}


def _peaks(done: Sequence[Timing]) -> dict[str, Any]:
    """The most tokens in one whole second of the run, and the most requests open at one moment."""
    first = min(timing.start for timing in done)
    tokens: Counter[int] = Counter()
    for timing in done:
        for second, chunks in Counter(int(arrival - first) for arrival in timing.arrivals).items():
            tokens[second] += round(chunks * timing.output_len / len(timing.arrivals))
    changes = sorted([(t.start, 1) for t in done] + [(t.arrivals[-1], -1) for t in done])
    return {
        "max_output_tokens_per_s": float(max(tokens.values())),
        "max_concurrent_requests": int(np.cumsum([change for _, change in changes]).max()),
    }
