"""Serves a model on an emulated small card, and sets what it took beside what was planned.

    python benchmarks/small_cards.py MODEL_FOLDER GIB [--prompt TOKENS] [--options JSON]

The folder needs only a config.json, since the weights are random. A card of N GiB is this GPU with a
`gpu_memory_utilization` of 0.92 x N over its size. The peak is the whole process's, as nvidia-smi sees it.
"""

import argparse
import json
import os
import random
import subprocess
import time
from contextlib import nullcontext

import torch

from snugllm._config.options import EngineOptions
from snugllm._engine.engine import Engine, start_runner
from snugllm._engine.messages import EngineRequest
from snugllm._ops.gpu import ops
from snugllm._step import Sampling

GIB = 2**30
WATCH = "nvidia-smi --query-compute-apps=pid,used_memory --format=csv,noheader,nounits -lms 100"


def report(**figures):
    print(json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}), flush=True)


def generate(engine, requests, prompt, tokens, after_step=lambda: None, **sampling):
    """The seconds that it takes. Tokens are drawn hot, or random weights would repeat one."""
    for index in range(requests):
        settings = Sampling(**{"temperature": 100.0, "top_k": 64, "seed": random.getrandbits(32)} | sampling)
        engine.add(EngineRequest(str(index), random.choices(range(1000, 30000), k=prompt), tokens, settings))
    start = time.perf_counter()
    while engine.has_work:
        engine.step()
        after_step()
    return time.perf_counter() - start


def route_evenly():
    """The worst case for a cache of experts. Random weights alone have favourites, as real ones do."""
    route = ops.route
    ops.route = lambda gpu, logits, experts: route(gpu, torch.rand_like(logits), experts)


def expert_misses(engine, steps=64):
    """The experts that one stream fetches for each token."""
    cache, held = engine.runner.model.ops.expert_cache, []
    if cache is None:
        return 0.0
    layers = cache.layers
    generate(engine, 1, 128, steps, lambda: held.append(torch.cat([x.homes >= x.count for x in layers])))
    states = torch.stack(held)[4:-4]
    return (states[1:] & ~states[:-1]).sum(1).float().mean().item()


def link_speed():
    """Of a copy from pinned memory, in GB/s."""
    host = torch.empty(2**26, dtype=torch.uint8, pin_memory=True)
    target = host.cuda()
    start = time.perf_counter()
    for _ in range(8):
        target.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    return 8 * host.nbytes / (time.perf_counter() - start) / 1e9


def main(timing=nullcontext):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("gib", type=float)
    parser.add_argument("--prompt", type=int, help="the long prompt's tokens (default: the whole context)")
    parser.add_argument("--options", type=json.loads, default={}, help="further options, as JSON")
    args = parser.parse_args()
    random.seed(0)
    route_evenly()
    watcher = subprocess.Popen(WATCH.split(), stdout=subprocess.PIPE, text=True, pipesize=2**20)
    try:
        useful = serve(args, timing)
    finally:
        watcher.terminate()
    lines = [line.split(", ") for line in watcher.communicate()[0].splitlines()]
    peak = max(int(line[1]) for line in lines if line[0] == str(os.getpid()) and len(line) == 2)
    report(peak_gib=peak / 1024, cap_gib=0.92 * args.gib, fixed_gib=(peak * 2**20 - useful) / GIB)


def serve(args, timing):
    """Returns the bytes of the weights and the cache."""
    share = 0.92 * args.gib * GIB / torch.cuda.mem_get_info()[1]
    options = {"kv_cache_dtype": "int8_per_token_head", "load_format": "dummy", "disable_log_stats": True}
    setups, start = [], time.perf_counter()
    engine = Engine(
        EngineOptions(args.model, gpu_memory_utilization=share, **options | args.options),
        lambda setup: setups.append(setup) or start_runner(setup),
    )
    [setup], cache = setups, engine.runner.num_slabs * engine.layout.slab_bytes
    report(start_up_s=time.perf_counter() - start, context=engine.max_model_len, planned=setup.max_model_len)
    report(cache_gib=cache / GIB, planned=setup.budget.cache / GIB)

    generate(engine, 1, 4096, 16)
    with timing():
        first, long_first, link = generate(engine, 1, 128, 1), generate(engine, 1, 8192, 1), link_speed()
        speed = 128 / (generate(engine, 1, 128, 129) - first)
    report(tokens_per_s=speed, prefill_per_s=8192 / long_first, link_gb_per_s=link)
    report(expert_misses_per_token=expert_misses(engine))

    heavy = {"top_k": 0, "top_p": 0.9, "presence_penalty": 1.0, "logprobs": 20}
    report(full_batch_s=generate(engine, setup.max_num_seqs, 150, 8, **heavy), requests=setup.max_num_seqs)
    if engine.runner.media:
        with torch.inference_mode():
            engine.runner.media.encode_largest()
    prompt = min(args.prompt or engine.max_model_len, engine.max_model_len - 4)
    report(long_prompt_s=generate(engine, 1, prompt, 4), tokens=prompt)
    return setup.budget.all_weights + cache


if __name__ == "__main__":
    main()
