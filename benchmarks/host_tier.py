"""What the host tier saves an evicted turn, and what it costs when nothing hits.

    python benchmarks/host_tier.py MODEL_FOLDER [--turn-tokens N] [--chat-tokens N] [--options JSON]

The folder needs only a config.json, since the weights are random. Engines with and without the tier take
turns on one runner, so they share weights, kernels and graphs.
"""

import argparse
import gc
import json
import random
import time
from contextlib import nullcontext
from dataclasses import replace
from statistics import median

from snugllm._config.options import EngineOptions
from snugllm._engine.engine import Engine, start_runner
from snugllm._engine.messages import EngineRequest
from snugllm._engine.startup import plan_setup
from snugllm._step import Sampling

NEW_TOKENS = 200
ANSWER_TOKENS = 32
CHATS = 8
SHORT_PROMPT = 1024  # fits in Gemma 4's window, so all of it is saved: the most bytes for the least compute
FIXED_CHUNK = 256  # never shrunk to suit the pool, so two runs round alike


class SmallerPool:
    """A runner, of whose slabs an engine sees only the first."""

    def __init__(self, runner, slabs):
        assert slabs <= runner.num_slabs, "raise kv_cache_memory_bytes in --options"
        self.submit, self.num_slabs = runner.submit, slabs

    def close(self):
        pass


class Bench:
    def __init__(self, options, timing):
        self.options, self.timing = options, timing
        setup = plan_setup(options)
        self.layout, self.vocab = setup.layout, range(setup.spec.vocab_size)
        self.runner = start_runner(setup)

    def engine(self, tier, length=None, **changes):
        """With a `length`, its pool holds two requests of that many tokens."""
        slabs = 2 * self.layout.slabs_per_request(length) + 1 if length else self.runner.num_slabs
        changes |= {"max_model_len": length} if length else {}
        changes |= {} if tier else {"kv_offloading_size": None}
        return Engine(replace(self.options, **changes), lambda _: SmallerPool(self.runner, slabs))

    def text(self, tokens):
        return random.choices(self.vocab, k=tokens)

    def flush(self, engine):
        """Fill the pool with other prompts' kept slabs."""
        count = engine.runner.num_slabs // (self.layout.slabs_per_request(SHORT_PROMPT) - 1) + 1
        generate(engine, [self.text(SHORT_PROMPT) for _ in range(count)], 1)


def report(figure, **values):
    rounded = {k: round(v, 4) if isinstance(v, float) else v for k, v in values.items()}
    print(json.dumps({"figure": figure, **rounded}), flush=True)


def generate(engine, prompts, tokens, **sampling):
    for index, prompt in enumerate(prompts):
        engine.add(EngineRequest(str(index), prompt, tokens, Sampling(**sampling)))
    outputs = []
    while engine.has_work:
        outputs += engine.step()
    return outputs


def timed(engine, prompts, tokens):
    start = time.perf_counter()
    outputs = generate(engine, prompts, tokens)
    return time.perf_counter() - start, outputs


def evicted_turn(bench, tokens, repeats=3):
    engine, prompt = bench.engine(True, tokens + 1024), bench.text(tokens)
    report("first turn", seconds=timed(engine, [prompt], 1)[0])
    times = []
    for _ in range(repeats):
        bench.flush(engine)
        prompt, before = prompt + bench.text(NEW_TOKENS), engine.stats()
        with bench.timing():
            seconds, (output,) = timed(engine, [prompt], 1)
        times.append(seconds)
    loaded = (engine.stats().loaded_slabs - before.loaded_slabs) * before.slab_bytes
    cached = output.cached_tokens / len(prompt)
    report("evicted turn", seconds=median(times), worst=max(times), cached=cached, gib=loaded / 2**30)


def no_hits(bench, requests, repeats):
    """The pool starts full, so each slab taken evicts one. With no hits, two engines can share its memory."""
    engines, times = {tier: bench.engine(tier) for tier in (False, True)}, {False: [], True: []}

    def run(tier):
        return round(timed(engines[tier], [bench.text(SHORT_PROMPT) for _ in range(requests)], 64)[0], 4)

    for tier, engine in engines.items():
        bench.flush(engine)
        run(tier)
    gc.freeze()  # as the server does. A full collection would take a tenth of a second out of some run
    before = engines[True].stats()
    with bench.timing():
        for repeat in range(repeats):
            for tier in (False, True) if repeat % 2 else (True, False):
                times[tier].append(run(tier))
    saved = (engines[True].stats().saved_slabs - before.saved_slabs) * before.slab_bytes / repeats
    cost = median(tiered / plain for plain, tiered in zip(*times.values(), strict=True)) - 1
    best = min(times[True]) / min(times[False]) - 1
    report(
        "no hits", cost=cost, of_the_best=best, saved_gib=saved / 2**30, plain=times[False], tier=times[True]
    )


def chats_in_turn(bench, tokens):
    """The same answers are those of an engine with no tier, on which each chat's turns come together."""
    openings, follow_up = [bench.text(tokens) for _ in range(CHATS)], bench.text(NEW_TOKENS)

    def take_turns(tier, order):
        engine = bench.engine(tier, tokens + 1024, max_num_batched_tokens=FIXED_CHUNK)
        chats, last_turns = list(openings), {}
        for chat in order:
            # Tokens are drawn hot, or random weights would repeat one.
            outputs = generate(engine, [chats[chat]], ANSWER_TOKENS, temperature=10.0, seed=chat, logprobs=1)
            answer = [token for output in outputs for token in output.token_ids]
            logprobs = [output.logprobs.values.tolist() for output in outputs]
            last_turns[chat] = outputs[0].cached_tokens / len(chats[chat]), answer, logprobs
            chats[chat] = chats[chat] + answer + follow_up
        return zip(*last_turns.values(), strict=True)

    shares, answers, logprobs = take_turns(True, [*range(CHATS)] * 2)
    report("chats in turn", cached=sum(shares) / CHATS, least=min(shares))
    _, right_answers, right_logprobs = take_turns(False, sorted([*range(CHATS)] * 2))
    report("chats in turn", same_tokens=answers == right_answers, same_logprobs=logprobs == right_logprobs)


def main(timing=nullcontext):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--turn-tokens", type=int, default=24_000, help="0 leaves this part out")
    parser.add_argument("--requests", type=int, default=24, help="that hit nothing; 0 leaves this part out")
    parser.add_argument("--repeats", type=int, default=6, help="of those")
    parser.add_argument("--chat-tokens", type=int, default=8192, help="0 leaves this part out")
    parser.add_argument("--options", type=json.loads, default={}, help="further options, as JSON")
    args = parser.parse_args()
    random.seed(0)
    defaults = {
        "load_format": "dummy",
        "language_model_only": True,
        "disable_log_stats": True,
        "kv_cache_dtype": "int8_per_token_head",
        "kv_cache_memory_bytes": 6 * 2**30,
        "kv_offloading_size": 10,
        "cpu_offload_gb": 0,
        "max_model_len": max(args.turn_tokens, args.chat_tokens, SHORT_PROMPT) + 1024,
        "max_num_seqs": 32,
    }
    bench = Bench(EngineOptions(args.model, **defaults | args.options), timing)
    if args.turn_tokens:
        evicted_turn(bench, args.turn_tokens)
    if args.requests:
        no_hits(bench, args.requests, args.repeats)
    if args.chat_tokens:
        chats_in_turn(bench, args.chat_tokens)


if __name__ == "__main__":
    main()
