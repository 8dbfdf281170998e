"""Kernels start up under the ones before them. One that reads too early gives results that vary."""

import random

import pytest
from support.tiny import MAX_MODEL_LEN, POOL_BYTES, tiny_cases, tiny_model, user_says

from snugllm import LLM, SamplingParams

pytestmark = pytest.mark.gpu


def test_a_short_prompt_gets_the_same_logprobs_whatever_its_slabs_held_before():
    """Such a prompt poses as decode rows, which attend to what the same step writes."""
    llm = LLM(
        tiny_model("gemma4-shared"),
        device="cuda",
        kv_cache_dtype="int8_per_token_head",
        max_model_len=MAX_MODEL_LEN,
        max_num_seqs=64,
        kv_cache_memory_bytes=POOL_BYTES,
    )
    prompts = sorted({case["user"] for case in tiny_cases()}, key=lambda text: (len(text), text))[:20]
    params, seen = SamplingParams(temperature=0, max_tokens=3, logprobs=2), {}
    for turn in range(20):
        for prompt in random.Random(turn).sample(prompts, len(prompts)):
            llm.reset_prefix_cache()
            (output,) = llm.chat(user_says(prompt), params, use_tqdm=False)
            logprobs = [entry.logprob for row in output.outputs[0].logprobs for entry in row.values()]
            assert logprobs == seen.setdefault(prompt, logprobs)
