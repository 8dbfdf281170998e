"""Scripted replies in the Messages and Responses APIs, checked against the official clients' types."""

import asyncio
import json
import re

import anthropic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.toy import EOS, ids_of

from snugllm._config.model.reader import read_spec
from snugllm._config.options import EngineOptions
from snugllm._engine.messages import EngineOutput
from snugllm._errors import EngineError, RequestError
from snugllm._frontend.input_processor import InputProcessor, TextFiles
from snugllm._frontend.prompts import Prompts
from snugllm._frontend.text.markup import Markup
from snugllm._server.anthropic.messages_body import MessagesBody
from snugllm._server.anthropic.messages_reply import MessagesTranslator
from snugllm._server.budget import Budget, Claim
from snugllm._server.job import Job
from snugllm._server.json_text import long_json
from snugllm._server.openai.responses_body import ResponsesBody
from snugllm._server.openai.responses_reply import ResponsesTranslator
from snugllm._server.openai.responses_store import ResponseStore
from snugllm._server.openai.schemas import ChatBody
from snugllm._server.options import ServerOptions
from snugllm._server.streaming import EventStream

CONTEXT = 1024
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": %d}}\n</tool_call>'
SCRIPT = f"<think>Hm.</think>Sí.{CALL % 1}{CALL % 2}"


@pytest.fixture(scope="module")
def prompts(toy_model):
    options = EngineOptions(str(toy_model))
    files = TextFiles.load(options)
    markup = Markup(files.tokenizer, "qwen3", "hermes")
    return Prompts(
        InputProcessor(options, files, read_spec(toy_model, None), CONTEXT, markup), ServerOptions()
    )


def messages_reply(prompts, **fields):
    tools = [{"name": "f", "input_schema": SCHEMA}]
    body = MessagesBody(**{"messages": HELLO, "tools": tools, "max_tokens": 32000, **fields})
    return MessagesTranslator(body.chat_request(prompts), "toy", prompts)


def responses_reply(prompts, store=None, **fields):
    store = store or ResponseStore(is_on=False)
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}]
    body = ResponsesBody(**{"input": "Hello", "tools": tools, **fields})
    return ResponsesTranslator(body, body.read(prompts.processor, store), "toy", prompts, store)


def steps(translator, text, width, reason):
    """Feeds the text to the reply as an engine would, and pauses after each step."""
    (sequence,), ids = translator.reply.sequences, ids_of(text) + [EOS] * (reason == "stop")
    for start in range(0, len(ids), width):
        if sequence.finish_reason is None:
            last = reason if start + width >= len(ids) else None
            sequence.absorb(
                EngineOutput("r", ids[start : start + width], cached_tokens=4, finish_reason=last)
            )
            yield


def whole(translator, text, reason="stop"):
    list(steps(translator, text, CONTEXT, reason))
    return json.loads(long_json(translator.whole()))


def streamed(translator, text, width, reason="stop", error=None):
    frames = "".join(translator.stream(0) for _ in steps(translator, text, width, reason))
    lines = (frames + translator.end_stream(error)).splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
    assert lines[::3] == [f"event: {event['type']}" for event in events]
    return events


def prompt_of(translator, prompts):
    return prompts.processor.tokenizer.decode(translator.reply.sequences[0].request.prompt_token_ids)


def test_a_whole_message(prompts):
    reply = messages_reply(prompts)

    message = anthropic.types.Message.model_validate(whole(reply, SCRIPT))

    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "Sí.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("f", {"n": 1}), ("f", {"n": 2})]
    assert thought.signature and calls[0].id != calls[1].id
    usage = message.usage
    assert (usage.input_tokens + 4, usage.cache_read_input_tokens) == (reply.reply.usage().prompt_tokens, 4)


@pytest.mark.parametrize("width", [1, 5, CONTEXT])
def test_a_streamed_message_opens_and_closes_each_block_in_turn(prompts, width):
    events = streamed(messages_reply(prompts), SCRIPT, width)

    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    borders = [
        (e["type"].rpartition("_")[2], e["index"]) for e in events if "index" in e and "delta" not in e
    ]
    assert borders == [(border, index) for index in range(4) for border in ("start", "stop")]
    texts = [""] * 4
    for event in events:
        for key in {"thinking", "text", "partial_json"} & event.get("delta", {}).keys():
            texts[event["index"]] += event["delta"][key]
    assert [*texts[:2], *map(json.loads, texts[2:])] == ["Hm.", "Sí.", {"n": 1}, {"n": 2}]
    assert events[-2]["delta"]["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("fields", "text", "reason", "expected"),
    [
        ({}, "ab", "stop", ("end_turn", None)),
        ({"stop_sequences": ["b"]}, "abc", "stop", ("stop_sequence", "b")),
        ({"max_tokens": 2}, "ab", "length", ("max_tokens", None)),
        ({}, "ab", "length", ("model_context_window_exceeded", None)),
    ],
)
def test_why_a_message_stops(prompts, fields, text, reason, expected):
    message = whole(messages_reply(prompts, **fields), text, reason)

    assert (message["stop_reason"], message["stop_sequence"]) == expected


def test_a_call_that_is_cut_short_is_not_offered_as_complete(prompts):
    text = (CALL % 12345)[:-17]

    message = whole(messages_reply(prompts, max_tokens=len(text)), text, "length")
    response = whole(responses_reply(prompts), text, "length")

    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})
    assert response["status"] == response["output"][0]["status"] == "incomplete"


def test_arguments_are_passed_on_as_they_were_written(prompts):
    reply = messages_reply(prompts)
    list(steps(reply, CALL.replace("%d", "1e999"), CONTEXT, "stop"))

    assert '"input":{"n": 1e999}' in long_json(reply.whole())


def test_a_last_message_from_the_assistant_is_continued(prompts):
    reply = messages_reply(prompts, messages=[*HELLO, {"role": "assistant", "content": "Well,"}])

    assert prompt_of(reply, prompts).endswith("assistant: Well,")


def test_a_format_is_refused_where_it_could_not_hold(prompts):
    begun = [*HELLO, {"role": "assistant", "content": "{"}]

    with pytest.raises(RequestError, match="cannot go on"):
        messages_reply(prompts, messages=begun, output_config={"format": {"schema": SCHEMA}})
    with pytest.raises(RequestError, match="needs a schema"):
        responses_reply(prompts, text={"format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}})


@pytest.mark.parametrize("arguments", [None, [1], '{"n": '])
@pytest.mark.parametrize("result", [{"t": 21}, 21, [1, 2], [{"t": 21}], None])
def test_an_untidy_call_and_result_give_one_prompt_on_every_route(prompts, arguments, result):
    call = {"name": "f", "arguments": arguments}
    chat = [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": result}]
    blocks = [
        {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": arguments}]},
        {"role": "user", "content": [{"type": "tool_result", "content": result}]},
    ]
    items = [{"type": "function_call", **call}, {"type": "function_call_output", "output": result}]

    replies = (
        messages_reply(prompts, messages=HELLO + blocks, tools=[]),
        responses_reply(prompts, input=HELLO + items, tools=[]),
    )

    expected = prompts.read_chat(ChatBody(messages=HELLO + chat).conversation()).token_ids
    assert [reply.reply.sequences[0].request.prompt_token_ids for reply in replies] == [expected] * 2


def test_a_chats_calls_are_not_lost_on_the_other_routes(prompts):
    history = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}]

    for make, field in (messages_reply, "messages"), (responses_reply, "input"):
        with pytest.raises(RequestError, match=rf"{field}\[1\].tool_calls"):
            make(prompts, **{field: history})


@pytest.mark.parametrize("width", [1, 5, CONTEXT])
def test_a_streamed_response_ends_with_the_items_that_it_has_finished(prompts, width):
    events = streamed(responses_reply(prompts), SCRIPT, width)

    *_, last = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    thought, _, *calls = last.response.output
    assert (thought.content[0].text, last.response.output_text) == ("Hm.", "Sí.")
    assert [json.loads(call.arguments) for call in calls] == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("text", ["", "ab"])
def test_a_stream_that_fails_ends_with_its_protocols_error(prompts, text):
    error = EngineError("Not finite.")

    first, *_, last = streamed(messages_reply(prompts), text, 1, None, error)
    *_, failed = streamed(responses_reply(prompts), text, 1, None, error)

    assert first["type"] == "message_start"
    assert last == {"type": "error", "error": {"type": "api_error", "message": "Not finite."}}
    assert failed["type"] == "response.failed"
    assert Response.model_validate(failed["response"]).error.code == "server_error"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (messages_reply, ["ping", "ping", "message_start"]),
        (responses_reply, ["response.created", *["response.in_progress"] * 2, "response.output_item.added"]),
    ],
)
def test_a_stream_that_waits_for_its_first_token_shows_that_it_lives(prompts, make, expected):
    translator, chunks = make(prompts), []

    async def scenario():
        job = Job(translator.reply.sequences, True, 0, Claim(Budget()))

        async def send(message):
            chunks.append(message.get("body", b"").decode())
            if len(chunks) == 3:
                list(steps(translator, "ab", CONTEXT, "stop"))
                job.note_change(0, 3, is_last=True)

        await EventStream(translator, job, 0.001)({}, None, send)

    asyncio.run(scenario())

    assert re.findall("event: (.*)", "".join(chunks))[: len(expected)] == expected


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /.*/'}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}


def call_of(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("key", ["input", "diff"])
def test_a_custom_tool_gets_free_text_and_a_search_its_arguments(prompts, key):
    reply = responses_reply(prompts, tools=[PATCH, SEARCH])

    events = streamed(reply, call_of("patch", {key: '+ "a"\n'}) + call_of("tool_search", {"n": 1}), 3)

    *_, last = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    patch, search = last.response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+ "a"\n')
    assert (search.type, search.arguments) == ("tool_search_call", {"n": 1})
    assert [event["delta"] for event in events if "delta" in event] == [patch.input]
    assert "lark grammar" in prompt_of(reply, prompts)


def test_half_of_a_custom_tools_text_is_not_passed_on(prompts):
    response = whole(
        responses_reply(prompts, tools=[PATCH]), call_of("patch", {"input": "abc"})[:-17], "length"
    )

    assert (response["output"][0]["status"], response["output"][0]["input"]) == ("incomplete", "")


def test_tools_that_a_search_has_found_can_be_called(prompts):
    found = {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "look"}]}
    call = {"type": "tool_search_call", "call_id": "c", "arguments": {"n": 1}}
    output = {"type": "tool_search_output", "call_id": "c", "tools": [found]}
    reply = responses_reply(prompts, tools=[SEARCH], input=[*HELLO, call, output, call, output])

    (item,) = whole(reply, call_of("sky__look", {}))["output"]

    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "sky", "look")
    assert prompt_of(reply, prompts).count('"name": "sky__look"') == 1


def test_a_stored_response_is_continued_by_its_id_or_its_items(prompts):
    store = ResponseStore(is_on=True)
    first = Response.model_validate(whole(responses_reply(prompts, store, instructions="Be brief."), "Hi."))
    more = {"role": "user", "content": "More"}

    by_id = responses_reply(prompts, store, tools=[], input=[more], previous_response_id=first.id)
    by_item = responses_reply(prompts, store, tools=[], input=[*HELLO, {"id": first.output[0].id}, more])

    expected = "<bos>user: Hello<end>assistant: Hi.<end>user: More<end>assistant: "
    assert prompt_of(by_id, prompts) == prompt_of(by_item, prompts) == expected


def test_a_response_is_not_stored_against_the_clients_wish(prompts):
    store, body = ResponseStore(is_on=True), ResponsesBody(input="Hello", store=False)

    assert body.read(prompts.processor, store).items_to_store is None


@pytest.mark.parametrize(
    ("fields", "effort", "switch"),
    [
        ({"reasoning": {"effort": "low"}}, "low", None),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "none"}, "none", None),
        ({"reasoning": {"enabled": True}}, None, True),
        ({"reasoning": True}, None, True),
        ({"reasoning": "high"}, "high", None),
        ({"enable_thinking": True}, None, True),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, None, False),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, None, False),
    ],
)
def test_a_chat_may_ask_for_a_thought_in_several_ways(fields, effort, switch):
    conversation = ChatBody(messages=HELLO, **fields).conversation()

    assert (conversation.reasoning_effort, conversation.template_variables["enable_thinking"]) == (
        effort,
        switch,
    )


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"output_config": {"effort": "high"}}, "none"),
        ({"thinking": {"type": "disabled"}}, "none"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
    ],
)
def test_a_message_thinks_only_when_thinking_asks_for_it(prompts, fields, effort):
    assert (
        MessagesBody(messages=HELLO, max_tokens=1, **fields).conversation(prompts).reasoning_effort == effort
    )
