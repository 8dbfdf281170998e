"""Trained models give the right answers from every cache format, starting with their first request."""

import pytest
from support.tiny import (
    DEVICES,
    LONGEST_ANSWER,
    MAX_MODEL_LEN,
    MODELS,
    POOL_BYTES,
    tiny_cases,
    tiny_model,
    user_says,
)

from snugllm import LLM, SamplingParams
from snugllm._config.cache_formats import FORMAT_CHOICES

# "fp8" is another name for "fp8_e4m3".
FORMATS = [name for name in FORMAT_CHOICES if name != "fp8"]
MISSES_ALLOWED = {"int4_per_token_head": 2}


@pytest.mark.parametrize("kv_cache_dtype", FORMATS)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("device", DEVICES)
def test_answers_every_case(device, model, kv_cache_dtype):
    cases = tiny_cases()
    llm = LLM(
        tiny_model(model),
        device=device,
        kv_cache_dtype=kv_cache_dtype,
        max_model_len=MAX_MODEL_LEN,
        max_num_seqs=64,
        kv_cache_memory_bytes=POOL_BYTES,
    )

    outputs = llm.chat(
        [user_says(case["user"]) for case in cases],
        SamplingParams(temperature=0, max_tokens=LONGEST_ANSWER),
        use_tqdm=False,
    )

    answers = [(case["answer"], output.outputs[0].text) for case, output in zip(cases, outputs, strict=True)]
    misses = [(wanted, got) for wanted, got in answers if wanted != got]
    assert len(answers) == 60
    assert len(misses) <= MISSES_ALLOWED.get(kv_cache_dtype, 0), misses
