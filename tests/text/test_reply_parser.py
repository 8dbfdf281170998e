"""Thoughts, content and tool calls come apart in the same way however the output is split."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm._frontend.output.reply_parser import ReplyParser, markers_of
from snugllm._frontend.text.markup import CALL_SYNTAXES, THOUGHT_SYNTAXES

Q = '<|"|>'
FAMILIES = {
    "gemma4": (THOUGHT_SYNTAXES["gemma4"], CALL_SYNTAXES["gemma4"]),
    "qwen3": (THOUGHT_SYNTAXES["qwen3"], CALL_SYNTAXES["hermes"]),
}


def joined(chunks, family, cut_short=False, **options):
    """The reasoning, content and calls that a client would put together."""
    parser = ReplyParser(*FAMILIES[family], **options)
    reasoning, content, calls = "", "", []
    for number, chunk in enumerate(chunks, 1):
        if number < len(chunks) and parser.passes(chunk):
            content += chunk
            continue
        delta = parser.feed(chunk) if number < len(chunks) else parser.finish(chunk, cut_short)
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for call in delta.calls:
            if call.name is not None:
                calls.append([call.name, ""])
            assert call.index == len(calls) - 1
            calls[-1][1] += call.arguments
    return reasoning, content, calls


def parse(text, family="gemma4", **options):
    """Also checks every split in two, and the split into characters."""
    reasoning, content, calls = whole = joined([text], family, **options)
    assert joined(list(text), family, **options) == whole
    for cut in range(len(text) + 1):
        assert joined([text[:cut], text[cut:]], family, **options) == whole
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def call(arguments, name="f"):
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>"


@pytest.mark.parametrize(
    ("text", "in_thought", "reasoning", "content"),
    [
        ("<|channel>thought\nA<channel|>B", False, "A", "B"),
        ("A<channel|>B", True, "A", "B"),
        ("<|channel>thought\nA\n\nC\n<channel|>B", False, "A\n\nC", "B"),
        ("<|channel>thought\n<channel|>B", False, "", "B"),
        ("<|channel>thought<channel|>B", False, "", "B"),
        ("thoughtful<channel|>B", True, "thoughtful", "B"),
        ("<|channel>thought\nNever ends", False, "Never ends", ""),
        ("B<channel|>", False, "", "B"),
        (" a < b <|chan", False, "", " a < b <|chan"),
        (" \n", False, "", " \n"),
    ],
)
def test_thought_and_content(text, in_thought, reasoning, content):
    assert parse(text, in_thought=in_thought) == (reasoning, content, [])


def test_two_calls_keep_their_types_and_leak_no_marker():
    text = 'if (a < b) { c: [1] } <d> \\n "e"\n}'

    result = parse(f"One moment.{call('on:true,rate:12.5')}\n{call(f'code:{Q}{text}{Q}', 'g')}\n")

    assert result == ("", "One moment.", [("f", {"on": True, "rate": 12.5}), ("g", {"code": text})])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('ids:["a_1"]', {"ids": ["a_1"]}),
        ('opts:{"mode": "slow"}', {"opts": {"mode": "slow"}}),
        ('ids=["b"]', {"ids": ["b"]}),
        ("place:Lima, PeruQ,limit:3", {"place": "Lima, Peru", "limit": 3}),
        ("rows:{Q7Q:QnewQ}", {"rows": {"7": "new"}}),
        ("ids:[1,2]],more:true", {"ids": [1, 2], "more": True}),
        ("a:1],b:2", {"a": 1, "b": 2}),
        ("a:[{b:1},{b:[]}", {"a": [{"b": 1}, {"b": []}]}),
        ("", {}),
        ("a:,b:None,c:'it\\'s'", {"a": None, "b": None, "c": "it's"}),
        ("city:Lima,days:3,tags:[a, b]", {"city": "Lima", "days": 3, "tags": ["a", "b"]}),
        ("url:http://x/?a=1Q,zip:007", {"url": "http://x/?a=1", "zip": "007"}),
        ("city:QLima", {"city": "Lima"}),
        ("note:Qa <tool_call|> b <channel|>Q", {"note": "a <tool_call|> b <channel|>"}),
        ('a:"\\u00e9\\d\n"', {"a": "é\\d\n"}),
    ],
)
def test_arguments_as_the_model_writes_them(written, meant):
    assert parse(call(written.replace("Q", Q))) == ("", "", [("f", meant)])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (call("a:1") + "<tool_call|>", "f"),
        (call("a:1", "mcp-fs.v2:read"), "mcp-fs.v2:read"),
        ("<|tool_call>:f{a:1}<tool_call|>", "f"),
        ("<|tool_call>call:f(a=1)<tool_call|>", "f"),
        ("<|tool_call>call:f{a:1}", "f"),
    ],
)
def test_slips_around_a_call(text, name):
    assert parse(text) == ("", "", [(name, {"a": 1})])


def test_call_ends_a_thought_and_may_have_no_arguments():
    assert parse("A<|tool_call>call:f<tool_call|>", in_thought=True) == ("A", "", [("f", {})])


def test_arguments_stream_before_the_call_ends():
    (delta,) = ReplyParser(*FAMILIES["gemma4"]).feed(f"<|tool_call>call:write{{text:{Q}Once upon").calls

    assert (delta.name, delta.arguments) == ("write", '{"text": "Once upon')


def test_call_that_was_cut_short_is_not_repaired():
    *_, calls = joined([f"<|tool_call>call:remove{{path:{Q}/tmp"], "gemma4", cut_short=True)

    assert calls == [["remove", '{"path": "/tmp']]


def test_later_calls_can_be_dropped():
    assert parse(call("a:1") + call("a:2"), most_calls=1)[2] == [("f", {"a": 1})]


def test_content_from_a_grammar_is_left_alone():
    answer = ' {"a": "<|channel>"}'

    assert parse(f"<|channel>thought\nA<channel|>{answer}", verbatim=True) == ("A", answer, [])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "f", "arguments": {"a": "}</tool_call>"}}', {"a": "}</tool_call>"}),
        ('{"arguments": {"a": [1]}, "name": "f"}', {"a": [1]}),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "f"}', {}),
    ],
)
def test_hermes_calls(body, arguments):
    text = f"<think>\nA\n</think>\n\n<tool_call>\n{body}\n</tool_call>"

    assert parse(text, "qwen3") == ("A", "", [("f", arguments)])


def test_text_that_only_looks_like_hermes_is_content():
    assert parse("<tool_call>no</tool_call>, <think>", "qwen3") == ("", "no, <think>", [])


def outputs(family):
    starts = ["<|tool_call>call:f{", '<tool_call>{"name": "f", "arguments": {', "thought\n", "call:"]
    atoms = [*"{}[]():=,\"'\\<|> \na1-.é", "true", "\\u00", ",b:", *starts, *markers_of(*FAMILIES[family])]
    pieces = st.lists(st.sampled_from(atoms) | st.text(max_size=2), max_size=40)
    return st.tuples(st.sampled_from(["", *starts]), pieces.map("".join)).map("".join)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=500)
@given(data=st.data(), in_thought=st.booleans(), verbatim=st.booleans(), cut_short=st.booleans())
def test_any_split_of_any_output_streams_to_the_whole_result(family, data, in_thought, verbatim, cut_short):
    text = data.draw(outputs(family))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    options = {"in_thought": in_thought, "verbatim": verbatim, "cut_short": cut_short}

    whole = joined([text], family, **options)

    assert joined([text[a:b] for a, b in pairwise([0, *cuts, len(text)])], family, **options) == whole
    assert joined([*text, ""], family, **options) == whole
    assert cut_short or all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


def in_gemma(value):
    match value:
        case str():
            return f"{Q}{value}{Q}"
        case list():
            return f"[{','.join(map(in_gemma, value))}]"
        case dict():
            return f"{{{','.join(f'{key}:{in_gemma(item)}' for key, item in value.items())}}}"
    return json.dumps(value)


_KEYS = st.text("ab_-1é", min_size=1, max_size=4)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(_KEYS, _VALUES, max_size=4))
def test_sound_arguments_come_back_unchanged_from_either_notation(arguments):
    for written in (in_gemma(arguments), json.dumps(arguments), json.dumps(arguments, indent=1)):
        ((_, parsed),) = joined([call(written[1:-1])], "gemma4")[2]
        assert json.loads(parsed) == arguments


@pytest.mark.parametrize(
    "unit", ["[", "a:", ",", "x,", "<", "\\", '"', "}", " ", Q, "<tool_call|>", "<|tool_call>"]
)
def test_long_repetitions_end(unit):
    _, _, calls = joined(["<|tool_call>call:f{a:x", *[unit * 50] * 1000], "gemma4")

    assert [name for name, _ in calls] == ["f"]
