"""Thoughts, content and tool calls come apart in the same way however the output is split."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm._frontend.output.events import Arguments, CallStart, Text, Thought
from snugllm._frontend.output.reply_parser import ReplyFormat, ReplyParser
from snugllm._frontend.output.stop_strings import StopStrings
from snugllm._frontend.text.markup import CALL_SYNTAXES, THOUGHT_SYNTAXES

Q = '<|"|>'
FAMILIES = {
    "gemma4": (THOUGHT_SYNTAXES["gemma4"], CALL_SYNTAXES["gemma4"]),
    "qwen3": (THOUGHT_SYNTAXES["qwen3"], CALL_SYNTAXES["hermes"]),
}


def events_of(chunks, family="gemma4", cut_short=False, stops=(), **options):
    """Neighbours of one kind are joined."""
    form = ReplyFormat(*FAMILIES[family], **options)
    parser, events = ReplyParser(form, form.markers, StopStrings(stops)), []
    for chunk in [*chunks, None]:
        parser.finish(cut_short) if chunk is None else parser.add_text(chunk)
        for event in parser.take_events():
            if events and type(event) is type(events[-1]) is not CallStart:
                events[-1].text += event.text
            else:
                events.append(event)
    return events


def joined(chunks, family, **options):
    """The reasoning, content and calls that a client would put together."""
    texts, calls = {Thought: "", Text: ""}, []
    for event in events_of(chunks, family, **options):
        if isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, Arguments):
            assert event.index == len(calls) - 1
            calls[-1][1] += event.text
        else:
            texts[type(event)] += event.text
    return *texts.values(), calls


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
        ('city:QLima",days:3', {"city": "Lima", "days": 3}),
        ("city:QLima',days:3,on:true", {"city": "Lima", "days": 3, "on": True}),
        ('city:QLima"', {"city": "Lima"}),
        ('city:"LimaQ,days:3', {"city": "Lima", "days": 3}),
        ("city:'LimaQ,land:QPeruQ", {"city": "Lima", "land": "Peru"}),
        ("city:'Lima\",days:3", {"city": "Lima", "days": 3}),
        ('city:QLima",land:QPeruQ', {"city": "Lima", "land": "Peru"}),
        ('city:QLima", days: 3, land:"Peru"', {"city": "Lima", "days": 3, "land": "Peru"}),
        ("city:QLima,days:3,land:QPeruQ", {"city": "Lima", "days": 3, "land": "Peru"}),
        ("city:QLima,days:3", {"city": "Lima", "days": 3}),
        ('code:Qf("a",b=1)",n:3', {"code": 'f("a",b=1)', "n": 3}),
        ('ids:[Qa",QbQ],n:3', {"ids": ["a", "b"], "n": 3}),
        ('ids:[QaQ,Qb"],n:3', {"ids": ["a", "b"], "n": 3}),
        ("edits:[{old:Qa}],path:QbQ", {"edits": [{"old": "a"}], "path": "b"}),
        ('a:"QxQ",b:"y"Q,c:QQzQQ', {"a": "x", "b": "y", "c": "z"}),
        ("a:QxQ b:QyQ", {"a": "x", "b": "y"}),
        ('a:\'it\'s\',b:"say "hi" now"', {"a": "it's", "b": 'say "hi" now'}),
        ('a:Qx "y",n:3} b:cQ', {"a": 'x "y",n:3} b:c'}),
        ("og:url:QaQ,x:y:z:[1],12:30:{a=b:QcQ}", {"og:url": "a", "x:y:z": [1], "12:30": {"a=b": "c"}}),
        ("filter[name]:QaQ,it's:1", {"filter[name]": "a", "it's": 1}),
        ("pattern:a,-i:true", {"pattern": "a", "-i": True}),
        ("time:12:30", {"time": "12:30"}),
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
    parser = ReplyParser(ReplyFormat(*FAMILIES["gemma4"]), ["<|tool_call>", Q])

    parser.add_text(f"<|tool_call>call:write{{text:{Q}Once upon")

    assert parser.take_events() == [CallStart(0, "write"), Arguments(0, '{"text": "Once upon')]


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"type": "string"}, "1.10", "1.10"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "integer"}, "Q3Q", 3),
        ({"type": "integer"}, "Q3 daysQ", "3 days"),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, '"True"', True),
        ({"anyOf": [{"type": "integer"}, {}]}, "Q3Q", "3"),
        ({"type": "array"}, 'Q["a", 1]Q', ["a", 1]),
        ({"items": {"$ref": "#"}}, "[{b:7},{a:[{b:true}]}]", [{"b": "7"}, {"a": [{"b": "true"}]}]),
        ({"$ref": "#/properties/a"}, "Q3Q", "3"),
    ],
)
def test_a_value_takes_the_type_that_its_schema_declares(schema, written, meant):
    tools = {"f": {"type": "object", "properties": {"a": schema, "b": {"type": "string"}}}}

    calls = parse(call(f"a:{written},b:2".replace("Q", Q)), tools=tools)[2]

    assert calls == [("f", {"a": meant, "b": "2"})]


def test_declared_keys_settle_where_a_key_ends():
    tools = {"f": {"properties": {"og": {}, "og:count": {}, "drive": {}}}}

    (_, _, calls) = parse(call(f"og:count:3,og:4,drive:C:{Q}"), tools=tools)

    assert calls == [("f", {"og:count": 3, "og": 4, "drive": "C:"})]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("functions.get_weather", "get_weather"),
        ("default_api:Get_Weather", "get_weather"),
        ("getWeather", "get_weather"),
        ("tools.maps.get_weather", "maps.get_weather"),
        ("list_files", "mcp__fs__list_files"),
        ("READ", "READ"),
        ("x.read", "read"),
        ("weather", "weather"),
    ],
)
def test_a_name_becomes_the_declared_one_where_only_one_fits(written, meant):
    names = ["get_weather", "maps.get_weather", "mcp__fs__list_files", "read", "Read"]

    assert parse(call("", written), tools={name: {} for name in names})[2] == [(meant, {})]


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "count"),
    [
        ("call:f{a:1}<tool_call|>", "", "", 1),
        ("f{a:1}<tool_call|>", "", "", 1),
        ("I will.call:f{a:1}<tool_call|>\ncall:f{a:1} <tool_call|>", "", "I will.", 2),
        ("<|channel>thought\nA<channel|>call:f{a:1}<tool_call|>", "A", "", 1),
        ("thought\nA\n<channel|>B", "A", "B", 0),
        ("thought\nA<|tool_call>call:f{a:1}<tool_call|>thought\nC<channel|>", "AC", "", 1),
        ("thought<channel|>B", "", "B", 0),
        ("<|channel>thought\nA\ncall:f{a:1}<tool_call|>", "A", "", 1),
        (f"<|channel>thought\nMaybe call:f{{a:{Q}b{Q}}}?<channel|>B", "Maybe call:f{a:b}?", "B", 0),
    ],
)
def test_an_opener_may_be_missing(text, reasoning, content, count):
    assert parse(text, tools={"f": {}}) == (reasoning, content, [("f", {"a": 1})] * count)


@pytest.mark.parametrize(
    "text", ["thought\nis a noun", "thought", "call:f{a:1}", "Use call:f{a:1} here.", "a call: f", "f{", "ca"]
)
def test_prose_that_looks_like_a_call_or_a_thought_stays_prose(text):
    assert parse(text, tools={"f": {}}) == ("", text, [])


def test_a_hermes_call_may_lack_its_opener():
    text = '{"name": "Bob"} {"name": "f", "arguments": {"a": 1}}\n</tool_call>'

    assert parse(text, "qwen3") == ("", '{"name": "Bob"} ', [("f", {"a": 1})])


def test_a_marker_that_has_a_token_is_text_when_it_is_spelled_out():
    parser = ReplyParser(ReplyFormat(*FAMILIES["gemma4"]))

    parser.add_text(quoted := call(f"a:{Q}b{Q}"))
    parser.finish()

    assert parser.take_events() == [Text(quoted)]


def test_a_stop_string_fires_only_in_the_text():
    text = f"<|channel>thought\nno stop<channel|>a st{call(f'a:{Q}stop{Q}')}op, stop{call('')}"

    assert parse(text, stops=["stop"]) == ("no stop", "a stop, ", [("f", {"a": "stop"})])


def test_a_marker_may_be_the_stop_string():
    assert parse(call("a:1") + call("a:2"), stops=["<tool_call|>"]) == ("", "", [("f", {"a": 1})])


def test_events_keep_the_order_of_the_output():
    events = events_of([f"A{call('')}<|channel>thought\nB<channel|>C"])

    assert events == [Text("A"), CallStart(0, "f"), Arguments(0, "{}"), Thought("B"), Text("C")]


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
    starts += ["call:f{", '{"name": "f", "arguments": {', "f{", f"<|tool_call>call:f{{a:{Q}"]
    markers = ReplyFormat(*FAMILIES[family]).markers
    atoms = [*"{}[]():=,\"'\\<|> \na1-.é", "true", "\\u00", ",b:", *starts, *markers]
    pieces = st.lists(st.sampled_from(atoms) | st.text(max_size=2), max_size=40)
    return st.tuples(st.sampled_from(["", *starts]), pieces.map("".join)).map("".join)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=500)
@given(data=st.data(), in_thought=st.booleans(), verbatim=st.booleans(), cut_short=st.booleans())
def test_any_split_of_any_output_streams_to_the_whole_result(family, data, in_thought, verbatim, cut_short):
    text = data.draw(outputs(family))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    options = {"in_thought": in_thought, "verbatim": verbatim, "cut_short": cut_short}
    options |= {
        "tools": {"f": {"properties": {"a:b": {}, "b": {"type": "integer"}}}},
        "stops": data.draw(st.sampled_from([(), ["1-", "é"]])),
    }

    whole = events_of([text], family, **options)

    assert events_of([text[a:b] for a, b in pairwise([0, *cuts, len(text)])], family, **options) == whole
    assert events_of(text, family, **options) == whole
    arguments = [event.text for event in whole if isinstance(event, Arguments)]
    assert cut_short or all(isinstance(json.loads(text), dict) for text in arguments)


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
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.text("a1\"',:{}[] \\"),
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
