"""Requests of the Messages and Responses APIs become the conversations that Chat Completions would bring."""

import json
import logging

import pytest

from snugllm._errors import NotFoundError, RequestError
from snugllm._server.anthropic.messages_history import read_history
from snugllm._server.history import image_part, placed, text_part, tool_call
from snugllm._server.ignored_fields import MOST_NAMED, IgnoredFields
from snugllm._server.openai.responses_history import read_items
from snugllm._server.openai.responses_store import ResponseStore, Stored, item_id
from snugllm._server.openai.responses_tools import Toolbox
from snugllm._server.openai.schemas import ChatBody

PICTURE = "data:image/png;base64,AAAA"
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
ARGUMENTS = {"city": "Lima"}


def says(role, content):
    return {"role": role, "content": content}


def items(*given):
    return read_items(placed(list(given), "input"))


def function(name):
    return {"type": "function", "name": name, "parameters": None, "strict": None}


def namespace(name, *members):
    return {"type": "namespace", "name": name, "description": "Skies", "tools": list(map(function, members))}


def round_trip(arguments):
    calls = [tool_call(call_id, "look", arguments) for call_id in "ab"]
    return [
        says("user", "Go"),
        says("assistant", "Looking.") | {"reasoning": "Hm.", "tool_calls": calls},
        says("tool", "21") | {"tool_call_id": "a"},
        says("tool", [text_part("See"), image_part(PICTURE)]) | {"tool_call_id": "b"},
        says("user", "Well?"),
    ]


def test_blocks_of_a_round_trip():
    thoughts = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "redacted_thinking"}]
    calls = [{"type": "tool_use", "id": call_id, "name": "look", "input": ARGUMENTS} for call_id in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "21"},
        {"type": "tool_result", "tool_use_id": "b", "content": [text_part("See"), IMAGE_BLOCK]},
    ]
    turns = [
        says("user", "Go"),
        says("assistant", [*thoughts, text_part("Looking."), *calls]),
        says("user", [text_part("Well?"), *results]),
    ]

    assert read_history(None, turns) == round_trip(ARGUMENTS)


def test_items_of_a_round_trip():
    arguments = json.dumps(ARGUMENTS)
    seen = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": PICTURE}]

    messages = items(
        says("user", "Go"),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", **says("assistant", [{"type": "output_text", "text": "Looking."}])},
        *({"type": "function_call", "call_id": one, "name": "look", "arguments": arguments} for one in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "21"},
        {"type": "function_call_output", "call_id": "b", "output": seen},
        says("user", [{"type": "input_text", "text": "Well?"}]),
    )

    assert messages == round_trip(arguments)


def test_a_summary_stands_in_for_a_thought_and_a_refusal_is_text():
    messages = items(
        says("assistant", [{"type": "refusal", "refusal": "No."}]),
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": None},
        says("assistant", "Yes."),
    )

    assert messages == [says("assistant", "No."), says("assistant", "Yes.") | {"reasoning": "Hm."}]


@pytest.mark.parametrize("stamp", ["81b", "f82"])
def test_the_billing_line_is_dropped_however_the_system_text_is_sent(stamp):
    line = f"x-anthropic-billing-header: cc_version=2.1.358.{stamp}; cc_entrypoint=cli;"

    for system in (f"{line}\nBe brief.", [text_part(line), text_part("Be brief.")]):
        assert read_history(system, []) == [says("system", "Be brief.")]
    assert read_history([text_part(line)], []) == []


def test_failures_documents_and_tool_references_reach_the_model_as_text():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Jade."}}
    blocks = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No file.", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": "b",
            "content": [{"type": "tool_reference", "tool_name": "Read"}],
        },
        {"type": "tool_result", "tool_use_id": "c"},
        document,
    ]

    contents = [message["content"] for message in read_history(None, [says("user", blocks)])]

    assert contents == ["Error: No file.", "The tool Read can now be called.", "", "Notes\nJade."]


@pytest.mark.parametrize(
    ("read", "field"),
    [
        (lambda: read_history(7, []), "system"),
        (lambda: read_history(None, [says("tool", "x")]), "messages[0].role"),
        (
            lambda: read_history(None, [says("user", [{"type": "document", "source": {}}])]),
            "messages[0].content[0]",
        ),
        (lambda: read_history(None, [says("assistant", [{"type": "tool_use"}])]), "messages[0].content[0]"),
        (lambda: items(says("user", "x"), {"type": "web_search_call"}), "input[1]"),
        (lambda: items(says("user", [{"type": "input_file"}])), "input[0].content[0]"),
        (lambda: items(3), "input[0]"),
        (lambda: Toolbox([{"type": "file_search"}], "auto"), "tools[0]"),
        (lambda: Toolbox([namespace("sky", "")], "auto"), "tools[0].tools[0]"),
        (lambda: Toolbox([function("sky__a"), namespace("sky", "a")], "auto"), "tools[1]"),
        (
            lambda: Toolbox([], {"type": "allowed_tools", "mode": "auto", "tools": [function("a")]}),
            "tool_choice",
        ),
        (lambda: Toolbox([], {"type": "mcp"}), "tool_choice"),
    ],
)
def test_what_cannot_reach_the_model_is_refused_by_its_path(read, field):
    with pytest.raises(RequestError) as caught:
        read()

    assert caught.value.field == field and field in str(caught.value)


def test_namespaces_are_flattened_for_the_model_and_restored_for_the_client():
    tools = [function("look"), namespace("sky", "look", "rain"), {"type": "web_search"}]

    toolbox = Toolbox(tools, {"type": "function", "name": "rain"})

    assert [tool.name for tool in toolbox.tools] == ["look", "sky__look", "sky__rain"]
    assert "Skies" in toolbox.tools[1].description
    assert (toolbox.choice, toolbox.named) == ("required", "sky__rain")
    assert toolbox.address("look") == {"type": "function_call", "name": "look"}
    assert toolbox.address("sky__rain") == {"type": "function_call", "namespace": "sky", "name": "rain"}


def test_allowed_tools_narrows_the_list():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "b"}]}

    toolbox = Toolbox([function("a"), function("b")], choice)

    assert ([tool.name for tool in toolbox.tools], toolbox.choice) == (["b"], "required")


def test_a_full_store_forgets_what_was_used_least_recently():
    store, stored = ResponseStore(is_on=True, most_bytes=25), Stored("[]", "x" * 8)
    store.add("a", stored)
    store.add("b", stored)
    store.get("a")

    store.add("c", stored)

    assert store.get("a") == store.get("c") == stored
    with pytest.raises(NotFoundError, match="newer responses"):
        store.get("b")


def test_a_stored_item_is_found_by_its_id_until_its_response_is_deleted():
    store, response_id = ResponseStore(is_on=True), f"resp_{'0' * 32}"
    item = {"id": item_id("msg", response_id, 0)}
    store.add(response_id, Stored('["earlier"]', json.dumps({"output": [item]})))

    assert store.items([item["id"]]) == {item["id"]: item}
    assert store.conversation(response_id) == ["earlier", item]
    store.delete(response_id)
    with pytest.raises(NotFoundError):
        store.items([item["id"]])


def test_ignored_fields_are_named_once_and_only_so_many(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("snugllm"), "propagate", True)
    body = ChatBody(messages=[says("user", "x")], top_p=1, stream_options={"typo": 1}, **{"a\nb": 1})
    ignored = IgnoredFields()

    for paths in (body.ignored_fields(), body.ignored_fields(), map(str, range(10**4)), ["late"]):
        ignored.note(paths)

    first, second = dict.fromkeys(caplog.messages)
    assert first == "Ignoring these request fields: 'a\\nb', 'stream_options.typo'."
    assert second.count("'") == 2 * (MOST_NAMED - 2) and "No further" in second
