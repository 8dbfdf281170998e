"""A full GPU, on random weights of full size: idle time, the cost of sampling, and the memory that is left.

    python benchmarks/gpu_steps.py CONFIG_FOLDER [--gpu-memory-utilization 0.95]

Idle time is what passes on the GPU between one step's last kernel and the next one's first. It leaves out
gaps within a step, which open when the host falls behind. So the host's own time is shown too: as it nears
the step's, the host sets the pace.
"""

import argparse
import itertools
import random
import time
from statistics import mean, median
from typing import NamedTuple

import torch

from snugllm import LLM, SamplingParams

REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS = 128, 1024, 100
LONGEST = 32768
ROUNDS = 3
SAMPLINGS = {"greedy": {"temperature": 0}, "sampled": {"temperature": 1, "top_k": 64, "top_p": 0.95}}


class Timing(NamedTuple):
    """The milliseconds of one step."""

    whole: float
    idle: float
    host: float  # all but waiting for the GPU


def prompt(length):
    return {"prompt_token_ids": random.choices(range(100, 1000), k=length)}


def decode_steps(llm, **sampling):
    """A Timing for each step in which every request decodes."""
    runner, steps, waited = llm._engine.runner, [], 0.0
    submit = runner.submit

    def timed_wait(result):
        nonlocal waited
        began = time.perf_counter()
        tokens = result()
        waited += time.perf_counter() - began
        return tokens

    def timed_submit(step):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        result = submit(step)
        end.record()
        if len(step.token_ids) == len(step.slots) == REQUESTS:
            steps.append((start, end, time.perf_counter() - waited))
        return lambda: timed_wait(result)

    runner.submit = timed_submit
    params = SamplingParams(max_tokens=ANSWER_TOKENS, ignore_eos=True, **sampling)
    llm.generate([prompt(PROMPT_TOKENS) for _ in range(REQUESTS)], params, use_tqdm=False)
    del runner.submit
    return [
        Timing(start.elapsed_time(following), end.elapsed_time(following), 1e3 * (busy_later - busy))
        for (start, end, busy), (following, _, busy_later) in itertools.pairwise(steps)
    ]


def compare_samplings(llm):
    """They take turns, so that a busy spell on the host falls on both."""
    timings, means = {name: [] for name in SAMPLINGS}, {}
    for _, (name, sampling) in itertools.product(range(ROUNDS), SAMPLINGS.items()):
        timings[name] += decode_steps(llm, **sampling)
    for name, steps in timings.items():
        whole, idle, host = zip(*steps, strict=True)
        means[name] = mean(whole)
        print(
            f"{name}: {mean(whole):.3f} ms a step (median {median(whole):.3f}, slowest {max(whole):.3f}), "
            f"{sum(idle) / sum(whole):.2%} idle, the host busy for {mean(host):.3f} ms"
        )
    print(f"sampling costs {means['sampled'] / means['greedy'] - 1:+.1%}")


def heaviest_load(llm):
    """The longest prompt is scored while every other slot samples the expensive way."""
    others = SamplingParams(max_tokens=24, ignore_eos=True, top_p=0.9, presence_penalty=1, logprobs=20)
    scored = SamplingParams(max_tokens=1, prompt_logprobs=20)
    prompts = [*(prompt(32) for _ in range(255)), prompt(LONGEST - 1)]
    llm.generate(prompts, [*[others] * 255, scored], use_tqdm=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config_folder")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.95)
    args = parser.parse_args()
    options = {"load_format": "dummy", "kv_cache_dtype": "int8_per_token_head", "max_model_len": LONGEST}
    options["gpu_memory_utilization"] = args.gpu_memory_utilization
    llm = LLM(args.config_folder, skip_tokenizer_init=True, disable_log_stats=True, **options)
    compare_samplings(llm)
    heaviest_load(llm)
    free, total = torch.cuda.mem_get_info()
    print(f"after the heaviest load: {1 - free / total:.1%} of the GPU in use")


if __name__ == "__main__":
    main()
