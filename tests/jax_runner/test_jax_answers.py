"""The tiny trained models answer under JAX, and nothing compiles once they have started.

Compiling is slow on a CPU, so there it takes SNUGLLM_ALL_CASES=1 to run every case in every setting.
"""

import json
import shutil
from pathlib import Path

import jax
import pytest
from support.engines import ALL_CASES
from support.exporters import FORMATS, export
from support.tiny import DEVICES, LONGEST_ANSWER, MAX_MODEL_LEN, tiny_cases, tiny_model, user_says

from snugllm import LLM, SamplingParams, StructuredOutputsParams

INT8, INT4 = "int8_per_token_head", "int4_per_token_head"
SETTINGS = {
    "shared-w4a16": ("gemma4-shared", True, {"kv_cache_dtype": INT8, "kv_cache_dtype_global": "fp8"}),
    "dense-plain": ("gemma4-dense", False, {"kv_cache_dtype": "bfloat16", "kv_cache_dtype_global": INT4}),
    "shared-plain": ("gemma4-shared", False, {}),
    "dense-w4a16": ("gemma4-dense", True, {}),
}
USUAL_SETTINGS, USUAL_CASES = list(SETTINGS)[:2], slice(None, None, 11)


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **details):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("device", DEVICES)
def test_answers_the_cases_and_a_grammar_without_compiling(tmp_path, compilations, device, setting):
    everything = device == "cuda" or ALL_CASES
    if not everything and setting not in USUAL_SETTINGS:
        pytest.skip("needs SNUGLLM_ALL_CASES=1")
    cases = tiny_cases() if everything else tiny_cases()[USUAL_CASES]
    name, quantized, formats = SETTINGS[setting]
    folder = Path(tiny_model(name))
    if quantized:
        export(folder, tmp_path, FORMATS["w4a16"])
        for file in (
            "tokenizer.json",
            "tokenizer_config.json",
            "generation_config.json",
            "chat_template.jinja",
        ):
            shutil.copyfile(folder / file, tmp_path / file)
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 2**26}
    model = tmp_path if quantized else folder
    llm = LLM(model, runtime="jax", device=device, max_model_len=MAX_MODEL_LEN, **limits, **formats)
    assert compilations
    compilations.clear()

    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    form = StructuredOutputsParams(json=schema | {"type": "object"})
    guided = SamplingParams(structured_outputs=form, max_tokens=32, top_p=0.9, presence_penalty=1, seed=0)
    greedy = SamplingParams(temperature=0, max_tokens=LONGEST_ANSWER, logprobs=1)
    chats = [user_says(case["user"]) for case in [*cases, cases[0]]]
    *outputs, last = llm.chat(chats, [greedy] * len(cases) + [guided], use_tqdm=False)

    assert [output.outputs[0].text for output in outputs] == [case["answer"] for case in cases]
    assert json.loads(last.outputs[0].text) in ({"ok": True}, {"ok": False})
    assert not compilations
