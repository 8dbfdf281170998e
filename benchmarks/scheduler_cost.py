"""What the scheduler costs the host, with no model behind it, and how much a crowded pool recomputes.

    python benchmarks/scheduler_cost.py

A GPU decodes 128 requests in as little as 4 ms, so planning a step and taking in its result must cost far
less than that, however long the contexts and the queue are.
"""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import thread_time
from typing import NamedTuple

import numpy as np

from snugllm._config.cache_formats import FORMATS
from snugllm._config.model.spec import LayerSpec, ModelSpec, RopeSpec
from snugllm._engine.messages import EngineRequest
from snugllm._engine.scheduler.scheduler import Scheduler
from snugllm._engine.scheduler.step_builder import Limits, Plan
from snugllm._kv_cache.layout import CacheLayout, plan_layout
from snugllm._kv_cache.tables import SlabTables
from snugllm._step import Sampling, StepResult

TOKENS_PER_STEP = 8192


@dataclass(frozen=True)
class Load:
    requests: int = 256
    slots: int = 128
    room: int = 128  # finished requests that the pool holds at once
    prompt: int = 1024
    outputs: tuple[int, int] = (256, 256)  # least and most


class Sample(NamedTuple):
    seconds: float
    rows: int
    tokens: int


USUAL = Load()
SIZES = {
    "usual": USUAL,
    "10x context": replace(USUAL, prompt=10 * USUAL.prompt),
    "10x queue": replace(USUAL, requests=USUAL.slots + 10 * (USUAL.requests - USUAL.slots)),
    "10x batch": replace(USUAL, requests=2560, slots=1280, room=1280),
}
CROWDED = {
    "1,024 + 256": Load(requests=128, room=60),
    "1,024 + 16..512": Load(requests=512, room=50, outputs=(16, 512)),
    "128 + 1,024": Load(requests=128, room=60, prompt=128, outputs=(1024, 1024)),
}


def int8_layout(layers: tuple[LayerSpec, ...]) -> CacheLayout:
    spec = ModelSpec("gemma4", layers, 262_144, 2816, 262_144, 1e-6, "gelu_tanh", True, "bfloat16")
    return plan_layout(spec, FORMATS["int8_per_token_head"])


def layouts() -> dict[str, CacheLayout]:
    sliding = LayerSpec(16, 8, 256, RopeSpec((1.0,) * 128, 128), 1.0, 2112, window=1024)
    compact = LayerSpec(16, 2, 512, RopeSpec((1.0,) * 64, 256), 1.0, 2112, k_eq_v=True)
    plain = LayerSpec(32, 8, 128, RopeSpec((1.0,) * 64, 64), 1.0, 14_336)
    return {
        "Gemma 4 26B-A4B": int8_layout(((sliding,) * 5 + (compact,)) * 5),
        "Llama 8B": int8_layout((plain,) * 32),
    }


def loaded_scheduler(layout: CacheLayout, load: Load, caching: bool) -> Scheduler:
    length = load.prompt + load.outputs[1]
    tables = SlabTables(layout, load.room * layout.slabs_per_request(length) + 1, caching)
    scheduler = Scheduler(tables, Limits(length, load.slots, TOKENS_PER_STEP))
    rng = random.Random(0)
    for index in range(load.requests):
        scheduler.add(
            EngineRequest(str(index), [index] * load.prompt, rng.randint(*load.outputs), Sampling())
        )
    return scheduler


def drain(scheduler: Scheduler) -> Iterator[Sample]:
    """Run as the engine does, one step ahead. Other programs hardly disturb this thread's clock."""
    in_flight: deque[Plan] = deque()
    while scheduler.requests:
        began = thread_time()
        plan = scheduler.schedule()
        if plan:
            in_flight.append(plan)
        if len(in_flight) == 2 or not plan:
            oldest = in_flight.popleft()
            scheduler.update(oldest, StepResult(np.zeros((len(oldest.sampled), 1), np.int32)))
        if plan:
            yield Sample(thread_time() - began, len(plan.step.slots), len(plan.step.token_ids))


def report_cost(model: str, layout: CacheLayout) -> None:
    for name, load in SIZES.items():
        steps = list(drain(loaded_scheduler(layout, load, caching=True)))
        full = [1e3 * s.seconds for s in steps if s.rows == s.tokens and s.rows > 0.9 * load.slots]
        prefills = [s for s in steps if s.tokens > s.rows]
        per_token = 1e6 * sum(s.seconds for s in prefills) / sum(s.tokens for s in prefills)
        print(
            f"{model:16} {name:12} decode step: median {np.median(full):.3f} ms, mean {np.mean(full):.3f}, "
            f"p99 {np.percentile(full, 99):.3f}; steps with prefill: {per_token:.2f} us a token"
        )


def report_recomputation(model: str, layout: CacheLayout) -> None:
    for name, load in CROWDED.items():
        scheduler = loaded_scheduler(layout, load, caching=False)
        steps = list(drain(scheduler))
        totals = scheduler.totals
        needed = totals.prompt_tokens + totals.generated_tokens - load.requests
        print(
            f"{model:16} {load.requests} x ({name}), room for {load.room}: {len(steps)} steps, "
            f"{totals.preemptions} preemptions, {sum(s.tokens for s in steps) / needed - 1:.1%} recomputed"
        )


if __name__ == "__main__":
    for report in (report_cost, report_recomputation):
        for model, layout in layouts().items():
            report(model, layout)
