"""Where an offline chat ends, on a checkpoint that was saved with too few end ids."""

import shutil

import pytest
from support.tiny import POOL_BYTES, tiny_model, user_says

from snugllm import LLM, SamplingParams

CITY = {"type": "string", "description": "City name"}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather", "parameters": PARAMETERS}


@pytest.fixture(scope="module")
def say(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resaved") / "model"
    shutil.copytree(tiny_model(), folder, ignore=shutil.ignore_patterns("generation_config.json"))
    llm = LLM(folder, device="cpu", kv_cache_memory_bytes=POOL_BYTES)

    def say(text, stop=None, **fields):
        params = SamplingParams(temperature=0, max_tokens=60, stop=stop, skip_special_tokens=False)
        (output,) = llm.chat(user_says(text), params, use_tqdm=False, **fields)[0].outputs
        assert output.finish_reason == "stop"
        return output.text

    return say


def test_a_stop_string_ends_the_answer_but_not_the_thought(say):
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    thought = "<|channel>thought\nThis is easy.\n<channel|>"

    assert say("Repeat: river stone", "easy", **thinks) == f"{thought}river stone"
    assert say("Repeat: river stone", ["s", "easy"], **thinks) == f"{thought}river "


def test_a_call_ends_where_its_result_would_begin(say):
    text = say("What is the weather in Lima?", "Lima", tools=[TOOL])

    assert text == '<|tool_call>call:get_weather{city:<|"|>Lima<|"|>}<tool_call|>'
