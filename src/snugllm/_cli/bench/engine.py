"""Times a whole engine on prompts of random tokens. The figures have vLLM's names."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugllm.inputs import TokensPrompt
from snugllm.llm import LLM
from snugllm.sampling_params import SamplingParams

_PERCENTILES = (10, 25, 50, 75, 90, 99)
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Workload:
    """Requests that all arrive at once, and each generate exactly `output_len` tokens `n` times."""

    requests: int
    input_len: int
    output_len: int
    n: int
    temperature: float

    @property
    def generated(self) -> int:
        return self.requests * self.n * self.output_len


class Stopwatch:
    """Every run gets new prompts, so that none finds a cached prefix."""

    def __init__(self, llm: LLM, vocab_size: int) -> None:
        self._llm, self._vocab_size = llm, vocab_size
        self._random = np.random.default_rng(0)

    def seconds(self, work: Workload) -> float:
        token_ids = self._random.integers(self._vocab_size, size=(work.requests, work.input_len)).tolist()
        prompts = [TokensPrompt(prompt_token_ids=ids) for ids in token_ids]
        params = SamplingParams(
            n=work.n, temperature=work.temperature, max_tokens=work.output_len, ignore_eos=True
        )
        start = time.perf_counter()
        self._llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - start


def latency(watch: Stopwatch, work: Workload, warm_ups: int, iterations: int) -> dict[str, Any]:
    runs = [watch.seconds(work) for _ in range(warm_ups + iterations)][warm_ups:]
    return {
        "avg_latency": float(np.mean(runs)),
        "output_tokens_per_second": work.generated / float(np.mean(runs)),
        "percentiles": dict(
            zip(map(str, _PERCENTILES), np.percentile(runs, _PERCENTILES).tolist(), strict=True)
        ),
        "latencies": runs,
    }


def throughput(watch: Stopwatch, work: Workload) -> dict[str, Any]:
    watch.seconds(Workload(2, work.input_len, min(work.output_len, _WARM_UP_TOKENS), 1, work.temperature))
    elapsed, tokens = watch.seconds(work), work.requests * work.input_len + work.generated
    return {
        "elapsed_time": elapsed,
        "num_requests": work.requests,
        "total_num_tokens": tokens,
        "requests_per_second": work.requests / elapsed,
        "tokens_per_second": tokens / elapsed,
        "output_tokens_per_second": work.generated / elapsed,
    }
