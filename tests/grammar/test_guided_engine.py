"""Masks reach the right rows of the right steps, with steps overlapping or not."""

import json
import re
from contextlib import closing

import pytest
from support.engines import engine_options, on_both_runners, spare_jax
from support.random_models import save_random_model
from support.toy import EOS, only, save_toy_model

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from snugllm._engine.engine import Engine
from snugllm._frontend.batch import run_batch
from snugllm._frontend.grammar.local import LocalGrammars, grammar_of
from snugllm._frontend.input_processor import InputProcessor, TextFiles

# Each token depends on the one before, so a mask that is one step late would show.
PATTERNS = [r"(ab|cd|ef){60}", r"(1x|2y|3z){50}!"]
POOL_BYTES = {"cpu": 2**19, "cuda": 2**18, "jax": 2**20}  # under a thousand tokens
METHODS = [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.9, "presence_penalty": 1}]


@pytest.fixture(scope="module")
def llm(toy_model):
    return LLM(toy_model, device="cpu", kv_cache_memory_bytes=2**22)


def matching(pattern, **params):
    return SamplingParams(structured_outputs=StructuredOutputsParams(regex=pattern), max_tokens=200, **params)


def run(model, device, overlap, all_params):
    """The choices, the engine's last figures, and its calls to the runner."""
    options = engine_options(model, device, max_model_len=256, kv_cache_memory_bytes=POOL_BYTES[device])
    files, calls = TextFiles.load(options), []
    with closing(Engine(options, overlap=overlap)) as engine:
        submit = engine.runner.submit

        def logged_submit(step):
            calls.append("submit")
            wait = submit(step)
            return lambda: calls.append("wait") or wait()

        engine.runner.submit = logged_submit
        processor = InputProcessor(options, files, engine.spec, engine.max_model_len)
        choices = [
            processor.choices(str(number), [5 + number] * 9, params, grammar=grammar_of(params))[0]
            for number, params in enumerate(all_params)
        ]
        LocalGrammars(files).compile(choices)
        run_batch(engine, choices, use_tqdm=False)
        return choices, engine.stats(), calls


@pytest.mark.parametrize("overlap", [False, True])
@on_both_runners
def test_guided_and_free_requests_share_a_crowded_batch(toy_model, device, overlap, tmp_path, monkeypatch):
    spare_jax(device)
    monkeypatch.setattr("snugllm._engine.grammar.threads._LEAST_IN_BACKGROUND", 4)
    model = toy_model
    if device == "jax":
        save_toy_model(model := tmp_path, "gemma4-12b")
    guided = [matching(pattern, seed=1, **method) for pattern in PATTERNS for method in METHODS]
    free = SamplingParams(logit_bias=only("q"), max_tokens=150)

    choices, stats, _ = run(model, device, overlap, [params for one in guided for params in (one, free)])

    for params, choice in zip(guided, choices[::2], strict=True):
        assert re.fullmatch(params.structured_outputs.regex, choice.text)
        assert choice.finish_reason == "stop"
    assert {choice.text for choice in choices[1::2]} == {"q" * 150}
    assert stats.preemptions > 0
    assert stats.slabs_held == 0


def test_grammar_keeps_two_steps_in_flight_and_changes_no_token(toy_model):
    (overlapped,), _, calls = run(toy_model, "cpu", True, [matching(PATTERNS[0], seed=3)])
    (in_turn,), _, _ = run(toy_model, "cpu", False, [matching(PATTERNS[0], seed=3)])

    assert overlapped.token_ids == in_turn.token_ids
    assert calls[:201] == ["submit"] + ["submit", "wait"] * 100


def test_requests_may_leave_while_their_masks_are_being_made(toy_model):
    options = engine_options(toy_model, "cpu", max_model_len=256, max_num_seqs=40, max_num_batched_tokens=64)
    files, params = TextFiles.load(options), matching(PATTERNS[0])
    with closing(Engine(options, overlap=True)) as engine:
        processor = InputProcessor(options, files, engine.spec, engine.max_model_len)
        choices = [processor.choices(str(n), [5], params, grammar=grammar_of(params))[0] for n in range(41)]
        LocalGrammars(files).compile(choices)
        for choice in choices[1:]:
            engine.add(choice.request, choice.matcher)
        assert len(engine.step()) == 40
        for choice in choices[1:]:
            engine.abort(choice.request.request_id)

        run_batch(engine, choices[:1], use_tqdm=False)

    assert re.fullmatch(PATTERNS[0], choices[0].text)


def test_object_closes_though_the_model_prefers_whitespace(llm):
    schema = {"properties": {"a": {"type": "boolean"}, "b": {"type": "null"}}, "required": ["a", "b"]}
    form = StructuredOutputsParams(json=schema | {"type": "object", "additionalProperties": False})

    (output,) = llm.generate(
        "x", SamplingParams(structured_outputs=form, logit_bias=only(" \n\t\r"), max_tokens=32)
    )

    assert json.loads(output.outputs[0].text).keys() == {"a", "b"}
    assert output.outputs[0].finish_reason == "stop"


def test_model_that_wants_to_stop_closes_what_it_has_open(llm):
    strings = {"type": "array", "items": {"type": "string"}, "minItems": 2}
    form = StructuredOutputsParams(json={"type": "object", "properties": {"a": strings}, "required": ["a"]})
    bias = dict.fromkeys(only("x"), 50) | {EOS: 100}

    (output,) = llm.generate("x", SamplingParams(structured_outputs=form, logit_bias=bias, max_tokens=32))

    assert json.loads(output.outputs[0].text) == {"a": ["", ""]}


def test_grammar_outranks_bans_and_ignore_eos_runs_past_it(llm):
    banned = matching("ab", min_tokens=9, logit_bias=dict.fromkeys(only("a"), -float("inf")))
    endless = matching("ab", ignore_eos=True, logit_bias=only("z") | {EOS: 50})

    first, second = (output.outputs[0] for output in llm.generate(["x", "x"], [banned, endless]))

    assert (first.text, first.finish_reason) == ("ab", "stop")
    assert second.text == "ab" + "z" * 197


def test_logits_that_have_no_token_are_forbidden(tmp_path):
    save_toy_model(tmp_path)
    save_random_model(tmp_path, "llama", vocab_size=400)
    llm = LLM(tmp_path, device="cpu", kv_cache_memory_bytes=2**22)

    (output,) = llm.generate("x", matching("ok", logit_bias={287: 100, 288: 100, 399: 100}))

    assert output.outputs[0].text == "ok" and max(output.outputs[0].token_ids) < 260


def test_bad_grammar_is_refused_before_anything_runs(llm):
    with pytest.raises(ValueError, match="Prompt 1: The grammar cannot be used"):
        llm.generate(["x", "y"], [matching("a"), matching("(")])


def test_grammar_that_slows_the_batch_fails_only_its_request(llm, monkeypatch):
    monkeypatch.setattr("snugllm._engine.grammar.matcher._MOST_SLOW_SECONDS", 0.2)
    ambiguous = StructuredOutputsParams(grammar='start: "x" a\na: a a a a a a | "y" | "y" a | a "y"')
    doomed = SamplingParams(structured_outputs=ambiguous, max_tokens=900, logit_bias=only("y"))

    failed, sound = (output.outputs[0] for output in llm.generate(["x", "x"], [doomed, matching("ok")]))

    assert (failed.finish_reason, sound.text) == ("error", "ok")
    assert "too slow" in failed.stop_reason
