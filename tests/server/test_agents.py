"""The tiny Gemma 4 models think, call tools and follow schemas, for the official client and with no flag."""

import json

import jsonschema
import openai
import pytest
from support.server import CHAT, COMPLETIONS, serving
from support.tiny import DEVICES, MODELS, POOL_BYTES, tiny_model, user_says

CITY = {"type": "string", "description": "City name"}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the weather", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
WEATHER = "What is the weather in Lima?"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
BOS = 2

either_way = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=MODELS)
def server(request, device, tmp_path_factory):
    flags = f"--device={device}", f"--kv-cache-memory-bytes={POOL_BYTES}", "--max-num-seqs=16"
    log = tmp_path_factory.mktemp("server") / "log"
    with serving(log, tiny_model(request.param), *flags, "--served-model-name=tiny") as running:
        yield running


@pytest.fixture
def ask(server):
    """Returns the choice, which for a stream the client itself has put together."""

    def ask(messages, stream=False, thinks=None, extra=None, **fields):
        messages = user_says(messages) if isinstance(messages, str) else messages
        extra = (extra or {}) | (
            {} if thinks is None else {"chat_template_kwargs": {"enable_thinking": thinks}}
        )
        body = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 100, **fields}
        if not stream:
            return client.chat.completions.create(**body, extra_body=extra).choices[0]
        with client.chat.completions.stream(**body, extra_body=extra) as chunks:
            return chunks.until_done().current_completion_snapshot.choices[0]

    with openai.OpenAI(
        base_url=str(server.http.base_url.join("/v1")), api_key="none", max_retries=0
    ) as client:
        yield ask


def reasoning(choice):
    return getattr(choice.message, "reasoning", None)


def only_call(choice):
    (call,) = choice.message.tool_calls
    assert call.id and call.type == "function"
    return call.function.name, json.loads(call.function.arguments)


@either_way
@pytest.mark.parametrize("thinks", [True, False])
def test_tool_round_trip(ask, stream, thinks):
    first = ask(WEATHER, stream, thinks, tools=TOOLS)

    assert (first.finish_reason, only_call(first)) == ("tool_calls", ("get_weather", {"city": "Lima"}))
    assert not first.message.content
    assert reasoning(first) == ("This is easy." if thinks else None)

    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "21"}
    second = ask([*user_says(WEATHER), first.message, result], stream, thinks, tools=TOOLS)

    assert (second.finish_reason, second.message.content) == ("stop", "It is 21 degrees in Lima.")
    assert reasoning(second) == ("Now I know." if thinks else None)


@pytest.mark.parametrize("thinks", [True, False])
def test_required_makes_a_call_where_none_is_needed(ask, thinks):
    choice = ask("Continue: 7, 8, 9", True, thinks, tools=TOOLS, tool_choice="required", max_tokens=200)

    name, arguments = only_call(choice)
    jsonschema.validate(arguments, PARAMETERS)
    assert (name, choice.finish_reason) == ("get_weather", "tool_calls")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get_weather"}}}, "stop"),
        ({"tools": [{"type": "function", "function": FUNCTION | {"strict": True}}]}, "tool_calls"),
        ({"tools": TOOLS, "response_format": FORMAT}, "tool_calls"),
    ],
    ids=["named", "strict", "or_json"],
)
def test_grammar_lets_the_model_write_its_own_call(ask, fields, reason):
    choice = ask(WEATHER, thinks=True, **fields)

    assert (only_call(choice), choice.finish_reason) == (("get_weather", {"city": "Lima"}), reason)
    assert reasoning(choice) == "This is easy."


def test_auto_answers_in_words_where_no_tool_is_needed(ask):
    choice = ask("Repeat: river stone", tools=TOOLS)

    assert (choice.message.content, choice.message.tool_calls) == ("river stone", None)


def test_none_makes_no_call(ask):
    message = ask(WEATHER, tools=TOOLS, tool_choice="none", max_tokens=20).message

    assert not message.tool_calls
    assert "<" not in (message.content or "")


@either_way
@pytest.mark.parametrize("thinks", [None, False, True])
def test_schema_holds_after_the_thought(ask, stream, thinks):
    choice = ask("Repeat: river", stream, thinks, response_format=FORMAT)

    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert reasoning(choice) == ("This is easy." if thinks else None)


def test_reasoning_effort_asks_for_a_thought_which_can_be_left_out(ask):
    shown = ask("Repeat: river", reasoning_effort="high")
    hidden = ask("Repeat: river", reasoning_effort="high", extra={"include_reasoning": False})

    assert (reasoning(shown), shown.message.content) == ("This is easy.", "river")
    assert (reasoning(hidden), hidden.message.content) == (None, "river")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"response_format": FORMAT},
        {"tools": [{"type": "function", "function": FUNCTION | {"strict": True}}]},
    ],
    ids=["free", "schema", "strict"],
)
def test_a_thought_is_closed_at_its_budget(ask, fields):
    cut, whole = (
        ask("Repeat: river", thinks=True, extra={"thinking_token_budget": n}, max_tokens=40, **fields)
        for n in (4, 30)
    )

    assert reasoning(whole) == "This is easy."
    assert (
        reasoning(cut) and reasoning(whole).startswith(reasoning(cut)) and reasoning(cut) != reasoning(whole)
    )
    assert cut.message.content or cut.message.tool_calls


def test_a_message_names_that_budget_in_its_own_way(server):
    thinking = {"type": "enabled", "budget_tokens": 3}

    reply = server.post("/v1/messages", messages=user_says("Repeat: river"), max_tokens=9, thinking=thinking)

    assert reply["usage"]["output_tokens_details"]["thinking_tokens"] == 3 + 2  # with its markers


def test_every_kind_of_prompt_has_exactly_one_bos(server):
    def tokens(**body):
        return server.post("/tokenize", **body)["tokens"]

    def prompt_length(path, **body):
        return server.post(path, max_tokens=1, **body)["usage"]["prompt_tokens"]

    chat, plain = tokens(messages=user_says("river")), tokens(prompt="river")

    assert [chat[0], chat.count(BOS), plain[0], plain.count(BOS)] == [BOS, 1, BOS, 1]
    assert tokens(prompt="<bos>river") == plain
    assert prompt_length(CHAT, messages=user_says("river")) == len(chat)
    assert [prompt_length(COMPLETIONS, prompt=p) for p in ("river", "<bos>river", plain)] == [len(plain)] * 3
    assert prompt_length(COMPLETIONS, prompt=plain[1:]) == len(plain) - 1
