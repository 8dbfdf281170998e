"""Requests choose their adapters, from Python and over HTTP."""

import asyncio
import shutil

import pytest
from fastapi import FastAPI
from support.random_models import oracle_logits
from support.server import CHAT, COMPLETIONS, serving

from snugllm import LLM, AsyncLLM, SamplingParams
from snugllm._cli import main
from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError
from snugllm._server.openai.adapter_routes import add_adapter_routes
from snugllm._server.options import ServerOptions
from snugllm._server.served_models import UPDATING_VARIABLE, ServedModels
from snugllm.lora.request import LoRARequest

SMALL = {"device": "cpu", "kv_cache_memory_bytes": 2**24, "max_model_len": 256}
PROMPT = list(range(10, 140))
GREEDY = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
HELLO = [{"role": "user", "content": "Hello"}]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def who_gave(logprob, tuned, prompt=PROMPT):
    """The model whose best logprob this is."""
    best = {
        name: oracle_logits(model, prompt)[-1].log_softmax(-1).max() for name, model in tuned.oracles.items()
    }
    (name,) = (name for name in best if abs(best[name] - logprob) < 1e-4)
    return name


def describe(output, tuned):
    return who_gave(output.outputs[0].cumulative_logprob, tuned, output.prompt_token_ids), bool(
        output.num_cached_tokens
    )


@pytest.fixture(scope="module")
def llm(toy_model):
    return LLM(toy_model, enable_lora=True, **SMALL)


def test_one_or_a_list_and_no_prefix_is_shared(llm, tuned):
    a, b = LoRARequest("a", 1, tuned.a), LoRARequest("b", 2, str(tuned.b))

    def run(count, request):
        return [
            describe(o, tuned)
            for o in llm.generate([PROMPT] * count, GREEDY, lora_request=request, use_tqdm=False)
        ]

    assert run(1, None) == [(None, False)]
    assert run(2, a) == [("a", False), ("a", True)]
    assert run(3, [b, None, a]) == [("b", False), (None, True), ("a", True)]
    assert describe(llm.chat(HELLO, GREEDY, False, b)[0], tuned)[0] == "b"


@pytest.mark.parametrize("again", [{"lora_int_id": 4}, {"lora_int_id": 3, "load_inplace": True}])
def test_a_name_with_new_weights_finds_no_old_prefix(llm, tuned, tmp_path, again):
    def run(**fields):
        request = LoRARequest(tmp_path.name, lora_path=tmp_path, **fields)
        return describe(llm.generate(PROMPT, GREEDY, lora_request=request, use_tqdm=False)[0], tuned)

    shutil.copytree(tuned.a, tmp_path, dirs_exist_ok=True)
    assert run(lora_int_id=3) == ("a", False)
    shutil.copytree(tuned.b, tmp_path, dirs_exist_ok=True)
    assert run(lora_int_id=3) == ("a", True)
    assert run(**again) == ("b", False)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("a", "must be a LoRARequest"),
        ([None], "1 LoRARequests for 2"),
        (LoRARequest("x", 9, "./absent"), "no folder"),
    ],
)
def test_a_bad_request(llm, given, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(["a", "b"], lora_request=given)


def test_an_engine_without_room_says_so(toy_model, tuned):
    with pytest.raises(ValueError, match="enable_lora=True"):
        LLM(toy_model, **SMALL).generate("a", lora_request=LoRARequest("a", 1, tuned.a))


def test_async(toy_model, tuned):
    async def ask(request):
        outputs = [o async for o in engine.generate(PROMPT, GREEDY, str(request), lora_request=request)]
        return describe(outputs[-1], tuned)[0]

    async def ask_all():
        return await asyncio.gather(
            *map(ask, [LoRARequest("a", 1, tuned.a), None, LoRARequest("b", 2, tuned.b)])
        )

    engine = AsyncLLM(toy_model, enable_lora=True, **SMALL)
    assert asyncio.run(ask_all()) == ["a", None, "b"]
    engine.shutdown()


@pytest.fixture(scope="module")
def server(toy_model, tuned, tmp_path_factory):
    modules = f"a={tuned.a}", f'{{"name": "b", "path": "{tuned.b}", "base_model_name": "alias"}}'
    flags = "--device=cpu", "--kv-cache-memory-bytes=16M", "--served-model-name", "toy", "alias", "-dp", "2"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(UPDATING_VARIABLE, "True")
        log = tmp_path_factory.mktemp("lora") / "log"
        with serving(log, toy_model, *flags, "--enable-lora", "--lora-modules", *modules) as server:
            yield server


def complete(server, tuned, model):
    reply = server.post(COMPLETIONS, model=model, prompt=PROMPT, temperature=0, max_tokens=1, logprobs=0)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["model"], who_gave(reply["choices"][0]["logprobs"]["token_logprobs"][0], tuned), bool(cached)


def test_adapters_are_listed_and_chosen_on_any_replica(server, tuned):
    cards = [(card["id"], card["parent"]) for card in server.http.get("/v1/models").json()["data"]]
    assert cards == [("toy", None), ("alias", None), ("a", "toy"), ("b", "alias")]
    for cached in False, True:
        found = [complete(server, tuned, model) for model in ("a", "alias", "b")]
        assert found == [("a", "a", cached), ("toy", None, cached), ("b", "b", cached)]


def test_every_protocol_chooses_by_model(server):
    def answers(model):
        asked = {"model": model, "temperature": 0}
        replies = (
            server.post(CHAT, messages=HELLO, max_tokens=16, **asked),
            server.post("/v1/messages", messages=HELLO, max_tokens=16, **asked),
            server.post("/v1/responses", input=HELLO, max_output_tokens=16, **asked),
        )
        assert {reply["model"] for reply in replies} == {model}
        chat, message, response = replies
        parts = message["content"][0], response["output"][0]["content"][0]
        (text,) = {chat["choices"][0]["message"]["content"], *(part["text"] for part in parts)}
        return text

    assert len({answers(model) for model in ("toy", "a", "b")}) == 3


def test_loading_and_unloading(server, tuned, tmp_path):
    def status(path, **body):
        return server.http.post(path, json=body).status_code

    late = {"lora_name": "late", "lora_path": str(shutil.copytree(tuned.a, tmp_path / "late"))}
    assert status(LOAD, **late) == 200
    shutil.copytree(tuned.b, tmp_path / "late", dirs_exist_ok=True)
    assert complete(server, tuned, "late") == ("late", "a", False)

    assert status(LOAD, **late) == status(LOAD, **late | {"lora_name": "toy"}) == 400
    assert status(LOAD, **late | {"lora_path": str(tmp_path / "absent")}, load_inplace=True) == 404
    assert complete(server, tuned, "late") == ("late", "a", True)
    assert status(LOAD, **late, load_inplace=True) == 200
    assert complete(server, tuned, "late") == ("late", "b", False)

    body = {"model": "late", "prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=body) as reply:
        assert status(UNLOAD, lora_name="late") == 200
        assert b'"finish_reason":"length"' in reply.read()
    assert status(UNLOAD, lora_name="late") == status(COMPLETIONS, model="late", prompt="Hi") == 404


@pytest.mark.parametrize(("variable", "enabled"), [("0", True), ("1", False)])
def test_the_routes_need_the_variable_and_the_flag(toy_model, monkeypatch, variable, enabled):
    monkeypatch.setenv(UPDATING_VARIABLE, variable)
    add_adapter_routes(
        app := FastAPI(), ServedModels(EngineOptions(toy_model, enable_lora=enabled), ServerOptions())
    )
    assert LOAD not in [route.path for route in app.routes]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("x", "takes NAME=PATH"),
        ('{"name": 1', "takes NAME=PATH"),
        ({"name": "a", "path": "./absent"}, "no folder './absent'"),
    ],
)
def test_bad_modules(toy_model, entry, message):
    with pytest.raises(ConfigError, match=message):
        ServedModels(EngineOptions(toy_model, enable_lora=True), ServerOptions(lora_modules=[entry]))


def test_modules_need_the_flag(toy_model, capsys):
    assert main(["serve", str(toy_model), "--lora-modules", "a=x"])
    assert "Give --enable-lora" in capsys.readouterr().err
