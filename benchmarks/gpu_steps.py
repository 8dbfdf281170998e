"""A full GPU, on random weights of full size: idle time, the cost of sampling, and the memory that is left.

    python benchmarks/gpu_steps.py CONFIG_FOLDER [--gpu-memory-utilization 0.95]

Idle time is what passes on the GPU between one step's last kernel and the next one's first.
"""

import argparse
import itertools
import random
from statistics import mean

import torch

from snugllm import LLM, SamplingParams

REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS = 128, 1024, 100
LONGEST = 32768


def prompt(length):
    return {"prompt_token_ids": random.choices(range(100, 1000), k=length)}


def decode_steps(llm, **sampling):
    """The mean milliseconds of a step in which every request decodes, and how many of them were idle."""
    runner, steps = llm._engine.runner, []
    submit = runner.submit

    def timed_submit(step):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        result = submit(step)
        end.record()
        if len(step.token_ids) == len(step.seats) == REQUESTS:
            steps.append((start, end))
        return result

    runner.submit = timed_submit
    params = SamplingParams(max_tokens=ANSWER_TOKENS, ignore_eos=True, **sampling)
    llm.generate([prompt(PROMPT_TOKENS) for _ in range(REQUESTS)], params, use_tqdm=False)
    del runner.submit
    pairs = list(itertools.pairwise(steps))
    whole = mean(start.elapsed_time(following) for (start, _), (following, _) in pairs)
    return whole, mean(end.elapsed_time(following) for (_, end), (following, _) in pairs)


def heaviest_load(llm):
    """The longest prompt is scored while every other seat samples the expensive way."""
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
    greedy, idle = decode_steps(llm, temperature=0)
    print(f"greedy: {greedy:.3f} ms a step, {idle / greedy:.2%} idle")
    sampled, idle = decode_steps(llm, temperature=1, top_k=64, top_p=0.95)
    print(f"sampled: {sampled:.3f} ms a step ({sampled / greedy - 1:+.1%}), {idle / sampled:.2%} idle")
    heaviest_load(llm)
    free, total = torch.cuda.mem_get_info()
    print(f"after the heaviest load: {1 - free / total:.1%} of the GPU in use")


if __name__ == "__main__":
    main()
