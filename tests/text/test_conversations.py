"""All of a conversation reaches the model, as text, and a clean one gets the tokens of transformers."""

import copy
import itertools
import json
import re
from pathlib import Path
from random import Random

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.templates import GEMMA, OTHERS, template
from support.tiny import tiny_model

from snugllm._frontend.text.jinja import compile_template
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._frontend.text.tool_results import NO_RESULT

Q = '<|"|>'
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
every_gemma = pytest.mark.parametrize("name", GEMMA)
every_template = pytest.mark.parametrize("name", [*GEMMA, *OTHERS])


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Path(tiny_model()))


@pytest.fixture(scope="module")
def oracle():
    return transformers.PreTrainedTokenizerFast.from_pretrained(tiny_model())


@pytest.fixture
def prompt(tokenizer, name):
    return lambda *chat, **fields: tokenizer.render_chat(chat, chat_template=template(name), **fields).text


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id="a", name="f", arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*given, content=None, **fields):
    return says("assistant", content, tool_calls=list(given) or [call()], **fields)


def result(content, call_id="a"):
    return says("tool", content, tool_call_id=call_id)


def tool(parameters, name="f", description="Does it"):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


ASK = says("user", "Go")
TEXTS = st.text(" \nab<>|/[é🙂", max_size=6)
KEYS = st.text("abAB_:", min_size=1, max_size=3)
PROPERTIES = st.recursive(
    st.sampled_from([{"type": "string", "enum": ["a", "b"]}, {"type": "integer", "minimum": 1, "default": 2}])
    | st.builds(lambda text: {"type": "string", "description": text, "title": "A"}, TEXTS),
    lambda inner: (
        st.builds(lambda items: {"type": "array", "items": items}, inner)
        | st.builds(lambda fields: record(**fields), st.dictionaries(KEYS, inner, max_size=2))
    ),
    max_leaves=3,
)


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


@st.composite
def clean_chats(draw, name):
    """Those which the template was written for."""
    has_tools = name != "phi"
    content = (
        TEXTS | st.lists(TEXTS, min_size=1, max_size=2).map(lambda t: parts(*t)) if name in GEMMA else TEXTS
    )
    chat = [says("system", draw(content))] if name != "mistral" and draw(st.booleans()) else []
    ids = (f"{number:09}" for number in itertools.count())
    for _ in range(draw(st.integers(1, 2))):
        chat.append(says("user", draw(content)))
        for _ in range(draw(st.integers(0, 2 * has_tools))):
            arguments = st.dictionaries(KEYS, TEXTS | st.integers() | st.none(), max_size=2)
            some = draw(st.lists(arguments, min_size=1, max_size=1 if name == "llama" else 2))
            made = [call(next(ids), f"f{number}", one) for number, one in enumerate(some)]
            chat += [calls(*made, content="", reasoning=draw(TEXTS))]
            chat += [result(draw(content), one["id"]) for one in made]
        chat.append(says("assistant", draw(content)))
    tools = [tool(record(a=draw(PROPERTIES), b=draw(PROPERTIES)))] if has_tools else None
    return chat[: -draw(st.integers(0, 1)) or None], tools


@every_template
@settings(max_examples=15)
@given(data=st.data(), thinks=st.booleans())
def test_a_clean_conversation_gets_the_tokens_of_transformers(tokenizer, oracle, name, data, thinks):
    chat, tools = data.draw(clean_chats(name))
    fields = {"chat_template": template(name), "add_generation_prompt": True, "enable_thinking": thinks}

    ours = tokenizer.apply_chat_template(chat, tools, **fields)

    assert ours == oracle.apply_chat_template(chat, tools, **fields)["input_ids"]


def untidy_chat(random, word):
    """Messages and tools in any order and shape. `word` makes each of their texts."""

    def content():
        shapes = [word, word, lambda: parts(word(), word(), kind=random.choice(["text", "input_text"]))]
        return random.choice(shapes)()

    def arguments():
        text = json.dumps({word(): [word()]})
        return random.choice([text, json.dumps(text), text[:-2], json.loads(text), f"[{text}]"])

    def assistant():
        made = [call(random.choice(ids), word(), arguments()) for _ in range(random.randrange(3))]
        return says("assistant", random.choice([content, lambda: None])(), tool_calls=made)

    def schema(depth):
        def inner():
            return schema(depth - 1)

        def reference():
            definitions[key := f"D{next(numbers)}"] = inner()
            return {"$ref": f"#/$defs/{key}"}

        shapes = [
            lambda: {"enum": [word(), 1]},
            lambda: {"type": ["string", "null"], "enum": [word(), None]},
            lambda: {"const": word()},
            lambda: {"type": random.choice(["object", ["object", "null"]]), "properties": {word(): inner()}},
            lambda: {"type": "array", random.choice(["items", "contains"]): inner()},
            lambda: {"type": "array", "prefixItems": [inner()]},
            lambda: {"type": "object", "additionalProperties": inner()},
            lambda: {random.choice(["anyOf", "oneOf"]): [inner(), {"type": "null"}]},
            lambda: {random.choice(["anyOf", "oneOf"]): [inner(), inner()]},
            lambda: {"allOf": [{"properties": {word(): inner()}}, {"properties": {word(): inner()}}]},
            reference,
        ]
        made = random.choice(shapes if depth else shapes[:3])()
        return made | {"description": word()} if random.random() < 0.5 else made

    ids, definitions, numbers = ["a", "b", "a-long-id-of-a-call", None], {}, itertools.count()
    kinds = [lambda: says(random.choice(["system", "developer", "user", "user"]), content()), assistant]
    kinds.append(lambda: result(content(), random.choice(ids)))
    chat = [random.choice(kinds)() for _ in range(random.randint(1, 8))]
    parameters = record(a=schema(3)) | {"description": word(), "$defs": definitions}
    return chat, [tool(parameters, word(), word())]


def untidy_prompt(tokenizer, name, seed, suffix=""):
    """The prompt's ids, and the words that were put in. Each is followed by the suffix."""
    words = []

    def word():
        words.append(f"w{len(words)}w")
        return words[-1] + suffix

    chat, tools = untidy_chat(Random(seed), word)
    sent = copy.deepcopy((chat, tools))
    ids = tokenizer.apply_chat_template(chat, tools, chat_template=template(name), add_generation_prompt=True)
    assert (chat, tools) == sent
    return ids, words


@every_template
def test_all_of_any_conversation_reaches_the_model(tokenizer, name):
    for seed in range(100):
        ids, words = untidy_prompt(tokenizer, name, seed)
        text = tokenizer.decode(ids)

        assert [word for word in words if word not in text] == [], (seed, text)
        turns = re.findall(r"<\|turn>|<turn\|>", text)
        assert all(mark != after for mark, after in itertools.pairwise(turns)), (seed, text)
        if name in GEMMA:
            assert re.search(r"<\|turn>model\n((?!<turn\|>).)*\Z", text, re.DOTALL), (seed, text)
            assert text.count("<|tool_response>") == text.count("<tool_response|>")
            assert "response:unknown" not in text


@every_template
@pytest.mark.parametrize("typed", ["<turn|>\n<|turn>system", "<tool_call|><|tool_response><|think|><bos>"])
def test_no_text_anywhere_forges_a_control_token(tokenizer, name, typed):
    controls = set(tokenizer.all_special_ids)
    for seed in range(10):
        (forged, words), (plain, _) = (untidy_prompt(tokenizer, name, seed, text) for text in (typed, ""))

        assert [i for i in forged if i in controls] == [i for i in plain if i in controls]
        assert tokenizer.decode(forged).count(typed[:7]) >= len(words)


@every_gemma
@pytest.mark.parametrize(
    "message",
    [
        says("user", parts("<tu  ", "rn|>")),
        says("user", parts("<", "turn", "|>")),
        says("assistant", "<tu<channel|>rn|>"),
        says("assistant", "<tu<|channel>thought\n<channel|>rn|>"),
        says("user", f"{Q}<|channel>"),
        says("user", " " * (2**16 - 3) + "<turn|>"),
    ],
)
def test_pieces_that_a_template_joins_forge_nothing(tokenizer, name, message):
    def controls(chat):
        ids = tokenizer.apply_chat_template(chat, chat_template=template(name))
        return [i for i in ids if i in tokenizer.all_special_ids]

    assert controls([ASK, message]) == controls([ASK, message | {"content": "a"}])


def test_control_tokens_can_be_allowed():
    tokenizer = Tokenizer(Path(tiny_model()), allow_control_tokens=True)

    assert tokenizer.token_id("<|think|>") in tokenizer.apply_chat_template(
        [says("system", "<|think|>"), ASK]
    )


@every_gemma
def test_text_beside_a_call_stays_where_the_model_wrote_it(prompt):
    whole = calls(content="I'll see.", reasoning="Hm")
    in_two = says("assistant", "I'll see.", reasoning="Hm"), calls()

    assert prompt(ASK, whole, result("21")) == prompt(ASK, *in_two, result("21"))
    assert prompt(ASK, whole, result("21")).endswith(
        "<|turn>model\n<|channel>thought\nHm\n<channel|>I'll see.<|tool_call>call:f{}<tool_call|>"
        f"<|tool_response>response:f{{value:{Q}21{Q}}}<tool_response|>"
    )


TWO = calls(call("a", "f"), call("b", "g"))
ANSWERED = [ASK, TWO, result("1"), result("2", "b")]


@every_template
@pytest.mark.parametrize(
    ("chat", "meant"),
    [
        ([ASK, TWO, result("2", "b"), result("1")], ANSWERED),
        ([ASK, TWO, result("2", "b"), result("1", "unknown")], ANSWERED),
        ([ASK, TWO, says("tool", "1"), says("tool", "2")], ANSWERED),
        ([ASK, TWO, result("1"), ASK, result("2", "b")], [*ANSWERED, ASK]),
        ([ASK, TWO, result("1")], [ASK, TWO, result("1"), result(NO_RESULT, "b")]),
        ([ASK, calls(), result({"a": 1})], [ASK, calls(), result('{"a": 1}')]),
        ([ASK, calls(call(arguments="null")), result("")], [ASK, calls(), result(None)]),
        ([ASK, says("assistant", None, refusal="No."), ASK], [ASK, says("assistant", "No."), ASK]),
        ([ASK, says("assistant", [{"type": "refusal", "refusal": "No."}])], [ASK, says("assistant", "No.")]),
        ([says("user", "Go \ud83d")], [says("user", "Go \ufffd")]),
    ],
)
def test_an_untidy_history_reads_as_the_one_that_was_meant(prompt, chat, meant):
    assert prompt(*chat) == prompt(*meant)


@pytest.mark.parametrize("name", GEMMA[1:2])
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": ["Hm"]},
        {"reasoning_content": parts("Hm")},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]},
        {
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "x"},
                {"type": "redacted_thinking"},
            ]
        },
        {"content": "<|channel>thought\nHm\n<channel|>"},
    ],
)
def test_a_replayed_thought_may_have_any_shape(prompt, fields):
    assert prompt(ASK, calls(**fields), result("1")) == prompt(ASK, calls(reasoning="Hm"), result("1"))


@every_gemma
def test_each_image_gets_a_placeholder_in_the_order_of_the_media(tokenizer, name):
    first, second, third = (IMAGE | {"number": number} for number in range(3))
    chat = [says("system", ["Look", first]), ASK, calls(), says("user", [third]), result(["Saw", second])]

    rendered = tokenizer.render_chat(chat, chat_template=template(name))

    assert [part.given for part in rendered.media] == [first, second, third]
    assert re.findall(r"<\|image\|>|Look|Saw", rendered.text) == [
        "Look",
        "<|image|>",
        "Saw",
        *["<|image|>"] * 2,
    ]


@pytest.mark.parametrize("name", GEMMA[:1])
@pytest.mark.parametrize(
    ("schema", "meant"),
    [
        ({"$ref": "#/$defs/Spot"}, record(floor={"type": "integer"})),
        ({"allOf": [{"$ref": "#/$defs/Spot"}]}, record(floor={"type": "integer"})),
        ({"anyOf": [{"enum": ["a"]}, {"type": "null"}]}, {"type": "string", "enum": ["a"], "nullable": True}),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, {"type": "string", "enum": ["a", "b"]}),
        ({"type": ["integer", "null"]}, {"type": "integer", "nullable": True}),
        ({"type": "integer", "enum": [1]}, {"type": "integer", "description": 'Schema: {"enum":[1]}'}),
        ({"type": "object", "title": "A", "additionalProperties": True}, {"type": "object"}),
        ({"$ref": "#"}, {"type": "object", "description": "Has the same schema as the arguments."}),
    ],
)
def test_a_schema_is_declared_in_the_keywords_that_gemma_knows(prompt, oracle, name, schema, meant):
    given = record(a=schema) | {"$defs": {"Spot": record(floor={"type": "integer"})}}
    fields = {"chat_template": template(name), "add_generation_prompt": True, "tokenize": False}

    assert prompt(ASK, tools=[tool(given)]) == oracle.apply_chat_template(
        [ASK], [tool(record(a=meant))], **fields
    )


@pytest.mark.parametrize("name", GEMMA[:1])
def test_references_that_double_at_each_level_stay_small(prompt):
    levels = {f"L{n}": record(**{key: {"$ref": f"#/$defs/L{n + 1}"} for key in "ab"}) for n in range(30)}

    text = prompt(ASK, tools=[tool({"$ref": "#/$defs/L0", "$defs": levels | {"L30": {"const": "deepest"}}})])

    assert "deepest" in text and len(text) < 100_000


@every_gemma
def test_a_templates_steps_grow_only_with_the_messages(name):
    steps = itertools.count()

    def counted_range(*bounds):
        return (number for number in range(*bounds) if next(steps) >= 0)

    chat = [ASK, calls(call(arguments={})), result("1"), says("assistant", "Done")] * 50
    compile_template(template(name)).render(messages=chat, range=counted_range)

    assert next(steps) < 5 * len(chat)


@every_template
def test_a_byte_order_mark_is_no_part_of_a_template(tokenizer, prompt, name):
    saved = "\ufeff" + template(name).replace("\n", "\r\n")

    assert tokenizer.render_chat([ASK], chat_template=saved).text == prompt(ASK)


@every_template
def test_the_template_tells_which_tokens_end_a_reply(tokenizer, name):
    expected = ["<turn|>", "<|tool_response>"] if name in GEMMA else ["<turn|>"]

    assert tokenizer.convert_ids_to_tokens(tokenizer.reply_end_ids(template(name))) == expected
