"""The trained drafters are as often right as in transformers, and change no answer."""

import json

import pytest
import torch
from support.drafters import ALWAYS
from support.server import CHAT, serving, streamed_text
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

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from snugllm.v1.metrics.reader import Counter, Vector

INT8, INT4 = "int8_per_token_head", "int4_per_token_head"
NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "City name"}},
        "required": ["city"],
    },
}


def open_llm(model, device, speculative_config, **options):
    sizes = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 64, "kv_cache_memory_bytes": POOL_BYTES}
    return LLM(tiny_model(model), device=device, speculative_config=speculative_config, **sizes | options)


def drafter_of(model):
    return {"model": tiny_model(f"{model}-assistant"), **ALWAYS}


def tokens_a_step(llm):
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in llm.get_metrics()}
    accepted, by_place = metrics["accepted_tokens"], metrics["accepted_tokens_per_pos"]
    assert isinstance(accepted, Counter) and isinstance(by_place, Vector)
    assert sum(by_place.values) == accepted.value
    return 1 + accepted.value / metrics["drafts"].value


@pytest.mark.parametrize(
    ("model", "method", "cache", "least"),
    [(model, "mtp", cache, 4.3) for model in MODELS for cache in (INT8, INT4)]
    + [(MODELS[0], "ngram", INT8, 1.3), (MODELS[1], "ngram", INT4, 1.3)]
    + [(MODELS[1], "mtp", "int4_recent_int8", 4.3)],
)
@pytest.mark.parametrize("device", DEVICES)
def test_acceptance(device, model, method, cache, least):
    # On a CPU the long prompts are most of the cost, so a third of the cases stand for all.
    cases = tiny_cases()[:: 3 if device == "cpu" else 1]
    llm = open_llm(
        model, device, drafter_of(model) if method == "mtp" else NGRAM | ALWAYS, kv_cache_dtype=cache
    )
    greedy = SamplingParams(temperature=0, max_tokens=LONGEST_ANSWER)
    outputs = llm.chat([user_says(case["user"]) for case in cases], greedy, use_tqdm=False)
    misses = sum(
        output.outputs[0].text != case["answer"] for case, output in zip(cases, outputs, strict=True)
    )
    print(f"{tokens_a_step(llm):.2f} tokens a step")
    assert misses <= (2 if cache == INT4 else 0)
    assert tokens_a_step(llm) > least


@pytest.mark.parametrize("device", DEVICES)
def test_a_drafter_rounded_to_8_bits_is_as_often_right(device):
    llm = open_llm(MODELS[0], device, drafter_of(MODELS[0]) | {"quantization": "int8"})
    llm.chat(user_says("Continue: 7, 8, 9"), SamplingParams(temperature=0, max_tokens=32), use_tqdm=False)
    assert llm._engine.runner.drafter._model.guess.low_bits.dtype == torch.uint8
    assert tokens_a_step(llm) > 4.3


SETTINGS = [
    {"temperature": 0, "stop": ["13,"]},
    {"temperature": 0, "max_tokens": 7, "logprobs": 2},
    {"temperature": 0, "min_tokens": 40},
    {"temperature": 0, "frequency_penalty": 2, "repetition_penalty": 1.5},
    {"temperature": 2.5, "top_k": 40, "top_p": 0.99, "seed": 1},
    {"temperature": 2.5, "seed": 2, "n": 2},
    {"temperature": 0, "structured_outputs": StructuredOutputsParams(regex=r"10, 11, 12, 2\d, [\d, ]{12}")},
    {"temperature": 0, "structured_outputs": StructuredOutputsParams(json={"type": "array", "maxItems": 3})},
]


def test_every_setting_gives_the_text_that_it_gives_with_no_drafter():
    def answers(llm, params):
        outputs = llm.chat([user_says("Continue: 7, 8, 9")] * len(params), params, use_tqdm=False)
        return [
            (own.text, own.token_ids, own.finish_reason, [*map(list, own.logprobs or ())])
            for output in outputs
            for own in output.outputs
        ]

    params = [SamplingParams(**{"max_tokens": 48} | setting) for setting in SETTINGS]
    expected = answers(open_llm(MODELS[0], "cpu", None), params)
    llm = open_llm(MODELS[0], "cpu", drafter_of(MODELS[0]))
    assert answers(llm, params) == expected
    before = llm._engine.stats().speculation
    answers(llm, params[-2:-1])
    assert llm._engine.stats().speculation.accepted_tokens >= before.accepted_tokens + 6, "under a grammar"


@pytest.mark.parametrize("device", DEVICES)
def test_a_server_drafts_through_thoughts_and_calls_and_reports_it(device, tmp_path):
    config = json.dumps({"model": tiny_model("gemma4-shared-assistant"), "num_speculative_tokens": 4})
    flags = f"--device={device}", f"--kv-cache-memory-bytes={POOL_BYTES}", "--max-num-seqs=4"
    with serving(tmp_path / "log", tiny_model("gemma4-shared"), *flags, "-sc", config) as server:
        counting = {"messages": user_says("Continue: 7, 8, 9"), "temperature": 0}
        chunks = server.stream(CHAT, **counting, chat_template_kwargs={"enable_thinking": True})
        assert streamed_text(chunks) == "10, 11, 12, 13, 14, 15, 16, 17"
        asking = {"messages": user_says("What is the weather in Lima?"), "temperature": 0}
        for choice in "auto", "required":
            reply = server.post(
                CHAT, **asking, tools=[{"type": "function", "function": WEATHER}], tool_choice=choice
            )
            [call] = reply["choices"][0]["message"]["tool_calls"]
            assert json.loads(call["function"]["arguments"]) == {"city": "Lima"}

        name = "spec_decode_num_accepted_tokens"
        by_place = [server.metric(f"{name}_per_pos_total", position=str(place)) for place in range(4)]
        assert 0 < by_place[3] <= by_place[0] <= server.metric("spec_decode_num_drafts_total")
        assert (
            sum(by_place)
            == server.metric(f"{name}_total")
            <= server.metric("spec_decode_num_draft_tokens_total")
        )
