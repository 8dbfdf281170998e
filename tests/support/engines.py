"""Runs whole engines on token ids, and checks their answers against transformers."""

import os
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from snugllm._config.options import EngineOptions
from snugllm._engine.engine import Engine, start_runner
from snugllm._engine.messages import EngineRequest
from snugllm._step import Sampling
from support.random_models import oracle_logits

ALL_CASES = bool(os.environ.get("SNUGLLM_ALL_CASES"))
# A GPU's kernels need 16 bits. float16 rounds the least, so the fewest faults can hide in its tolerance.
DTYPES = {"cpu": "float32", "cuda": "float16", "jax": "float32"}
TOLERANCES = {"cpu": 1e-4, "cuda": 0.06, "jax": 1e-4}
# As a device, "jax" is the JAX runner on the CPU.
on_both_runners = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "jax"]
)
_DEFAULTS = {
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 64 * 2**20,
}


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    top_ids: list[list[int]] = field(default_factory=list)  # the token, then the best few, at each position
    top_logprobs: list[list[float]] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: str | None = None


def spare_jax(device):
    """For a case that needs programs of its own, which take seconds to compile."""
    if device == "jax" and not ALL_CASES:
        pytest.skip("needs SNUGLLM_ALL_CASES=1")


def engine_options(folder, device, **options):
    place = {"device": "cpu", "runtime": "jax"} if device == "jax" else {"device": device}
    return EngineOptions(str(folder), **place | {"dtype": DTYPES[device]} | _DEFAULTS | options)


def open_engine(folder, device, overlap=None, **options):
    """For use in a `with` statement."""
    make_runner = _roomy_runner if device == "jax" else start_runner
    return closing(Engine(engine_options(folder, device, **options), make_runner, overlap))


def _roomy_runner(setup):
    """Arrays of the default sizes let engines share compiled programs. The scheduler keeps its own limits."""
    runner = start_runner(replace(setup, **{k: max(v, getattr(setup, k)) for k, v in _DEFAULTS.items()}))
    runner.num_slabs = min(runner.num_slabs, setup.layout.slabs_in(setup.kv_cache_memory_bytes))
    return runner


def fill_pool(engine, byte):
    """Overwrite the whole cache, on either runner."""
    runner = engine.runner
    if hasattr(runner, "pool"):
        with torch.inference_mode():
            runner.pool.slabs.fill_(byte)
    else:
        runner._pool = runner._pool * 0 + np.uint32(byte * 0x01010101)


def generate(engine, prompts, max_tokens, adapters=None, **sampling):
    """Run the prompts as one batch, greedily unless told otherwise."""
    for index, prompt in enumerate(prompts):
        request = EngineRequest(str(index), prompt, max_tokens, Sampling(logprobs=4, **sampling))
        engine.add(replace(request, adapter=adapters and adapters[index]))
    answers = [Answer(prompt) for prompt in prompts]
    while engine.has_work:
        for output in engine.step():
            answer = answers[int(output.request_id)]
            answer.tokens += output.token_ids
            answer.cached_tokens, answer.finish_reason = output.cached_tokens, output.finish_reason
            if output.logprobs is not None:
                answer.top_ids += output.logprobs.token_ids.tolist()
                answer.top_logprobs += output.logprobs.values.tolist()
    return answers


def logprob_errors(answer, oracle):
    """At each position, the error of every reported logprob, and last, how far the token is from the best.

    The oracle is fed the engine's own tokens, so a near tie that rounding tips does not spoil what follows.
    """
    logits = oracle_logits(oracle, answer.prompt + answer.tokens[:-1])[len(answer.prompt) - 1 :]
    logprobs = logits.log_softmax(-1)
    expected = logprobs.gather(1, torch.tensor(answer.top_ids))
    regret = logprobs.amax(-1, keepdim=True) - expected[:, :1]
    return torch.cat([torch.tensor(answer.top_logprobs) - expected, regret], dim=1).abs()


def assert_like_the_oracle(answers, oracle, device):
    for answer in answers:
        assert answer.finish_reason == "length"
        error = logprob_errors(answer, oracle).max()
        assert error < TOLERANCES[device], f"off by {error:.2g} after a prompt of {len(answer.prompt)} tokens"
