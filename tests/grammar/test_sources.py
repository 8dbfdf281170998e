"""Whatever a grammar lets a model write is what was asked for."""

import json
import re

import jsonschema
import numpy as np
import pytest
import tokenizers
from support.toy import EOS, save_toy_tokenizer

from snugllm import StructuredOutputsParams
from snugllm._engine.grammar.compiler import GrammarCompiler
from snugllm._engine.grammar.lookahead import masks_through_drafts
from snugllm._engine.grammar.matcher import (
    NO_GRAMMAR,
    GrammarMatcher,
    Thought,
    Vocabulary,
    advance_all,
    start_masks,
)
from snugllm._errors import RequestError
from snugllm._frontend.grammar.sources import MAX_GRAMMAR_CHARACTERS, Calls, Function, write_grammar
from snugllm._frontend.grammar.trial import _idle_workers, has_passed, try_grammar
from snugllm._frontend.output.events import Arguments, CallStart
from snugllm._frontend.output.reply_parser import ReplyFormat, ReplyParser
from snugllm._frontend.text.markup import CALL_SYNTAXES, THOUGHT_SYNTAXES
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._step import NO_DRAFT, REJECTED

GEMMA = CALL_SYNTAXES["gemma4"]
STRING, POINT = {"type": "string"}, {"$ref": "#/$defs/Point"}
PETS = {name: {"type": "object", "properties": {"kind": {"const": name}}} for name in ("cat", "dog")}
PET_REFERENCES = [{"$ref": f"#/$defs/{name}"} for name in PETS]
SCHEMAS = {
    "empty": {},
    "optional": {"properties": {"b": STRING, "a": {"type": "integer"}, "two words": {"type": "boolean"}}},
    "required": {
        "properties": {
            "unit": {"type": "string", "enum": ["°C", ""]},
            "code": {"type": "string", "pattern": "^[A-Z]{3}$"},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
            "name": {"type": ["string", "null"], "minLength": 2, "maxLength": 3},
            "tags": {"type": "array", "items": STRING, "minItems": 1, "maxItems": 2},
            "level": {"enum": [1, 12, None]},
        },
        "required": ["code", "days", "name", "tags", "level"],
    },
    "free": {"properties": {"any": {}, "map": {"type": "object"}}, "required": ["any", "map"]},
    "maps": {
        "properties": {
            "any": {"type": "object", "propertyNames": STRING, "additionalProperties": {"type": "null"}},
            "listed": {"type": "object", "propertyNames": {"$ref": "#/$defs/Key"}},
            "shaped": {
                "type": "object",
                "propertyNames": {"pattern": "^[ab]{2}$"},
                "additionalProperties": STRING,
            },
            "short": {"type": "object", "propertyNames": {"maxLength": 2}, "additionalProperties": STRING},
        },
        "required": ["any", "listed", "shaped", "short"],
        "$defs": {"Key": {"type": "string", "enum": ["-i", "og:url"]}},
    },
    "tagged": {
        "properties": {"pet": {"oneOf": PET_REFERENCES, "discriminator": {"propertyName": "kind"}}},
        "required": ["pet"],
        "$defs": PETS,
    },
    "recursive": {
        "$defs": {
            "Point": {
                "type": "object",
                "properties": {"x": {"type": "number"}, "next": {"anyOf": [POINT, {"type": "null"}]}},
                "required": ["x"],
            }
        },
        "properties": {"at": POINT, "one": {"type": "array", "items": POINT, "maxItems": 1}},
        "required": ["at"],
    },
}


def room(matcher, rows):
    return np.empty((rows, matcher.compiled.mask_bytes), np.uint8)


class Writer:
    """Stands in for a model, with a token for each byte and for each of Gemma 4's markers."""

    def __init__(self, folder):
        save_toy_tokenizer(folder)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_special_tokens(ReplyFormat(THOUGHT_SYNTAXES["gemma4"], GEMMA).markers)
        backend.save(str(folder / "tokenizer.json"))
        self.tokenizer = Tokenizer(folder)
        self.compiler = GrammarCompiler(Vocabulary(self.tokenizer.to_json(), (EOS,)))
        self.size = len(self.tokenizer)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def matcher(self, grammar, thought=None):
        compiled = self.compiler.compile(grammar.source)
        assert not isinstance(compiled, str)
        return GrammarMatcher(grammar, compiled, thought)

    def allowed(self, matcher):
        bits = start_masks([(0, matcher)], room(matcher, 1))().bits
        return np.flatnonzero(np.unpackbits(bits[0], bitorder="little")) if len(bits) else None

    def write(self, grammar, seed, likes='"}],' + GEMMA.quote + GEMMA.closer, liking=60):
        """A random text of the grammar. A liking for closers keeps it short."""
        matcher, random, text = self.matcher(grammar), np.random.default_rng(seed), b""
        weights = np.ones(self.size)
        weights[self.ids(likes)] = liking
        for _ in range(2000):
            allowed = self.allowed(matcher)
            token = int(random.choice(allowed, p=weights[allowed] / weights[allowed].sum()))
            assert matcher.advance(token) is None
            if token == EOS:
                return text.decode()
            text += self.tokenizer.token_bytes()[token]
        pytest.fail(f"it does not end: {text}")

    def calls(self, schema, syntax=GEMMA, several=False, strict=True):
        functions = [Function(name, schema, strict) for name in ("get", "get.all")]
        return Calls(functions, syntax, self.tokenizer.token_id, several)

    def takes(self, matcher, text):
        return all(matcher.advance(token) is None for token in [*self.ids(text), EOS])


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return Writer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize("syntax", CALL_SYNTAXES.values(), ids=CALL_SYNTAXES)
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_forced_calls_parse_and_fit_their_schema(writer, schema, syntax):
    grammar = write_grammar(None, writer.calls(schema, syntax, several=True))

    for seed in range(12):
        parser = ReplyParser(form := ReplyFormat(None, syntax), form.markers)
        parser.add_text(writer.write(grammar, seed))
        parser.finish()
        events = parser.take_events()

        assert events
        for start, arguments in zip(events[::2], events[1::2], strict=True):
            assert (type(start), type(arguments)) == (CallStart, Arguments)
            assert start.name in ("get", "get.all")
            jsonschema.validate(json.loads(arguments.text), schema | {"additionalProperties": False})


def test_gemma_may_write_a_call_as_it_was_trained_to(writer):
    grammar = write_grammar(None, writer.calls(SCHEMAS["optional"]))
    call = '<|tool_call>call:get{a:-3,b:<|"|>x "y"\n}<|"|>}<tool_call|>'

    assert writer.takes(writer.matcher(grammar), call)
    assert not writer.takes(writer.matcher(grammar), call * 2)


@pytest.mark.parametrize(
    "loose",
    [
        *(
            STRING | {"pattern": p}
            for p in ["^(?!-)a+$", "(?<=a)b", r"\ba", r"(a)\1", r"[^\0]", "[^]", "[^[]", "{a}"]
        ),
        {"type": "STRING", "format": "path", "x-order": 1},
        {"type": "any"},
        {"$ref": "#/$defs/gone"},
        {"enum": []},
        {"oneOf": [STRING, STRING | {"maxLength": 3}]},
        {"anyOf": [{"not": {}}, STRING, {"type": "number", "maximum": 1e308}]},
        {"anyOf": [STRING, {"patternProperties": {"^a": STRING, "b": STRING}}]},
        {"anyOf": [STRING, {"type": "object", "propertyNames": {"pattern": "^(?!_)"}}]},
    ],
)
def test_a_tool_that_is_not_strict_is_called_whatever_its_schema(writer, loose):
    schema = {"properties": {"a": loose, "b": {"type": "integer"}}, "required": ["a"]}
    grammar = write_grammar(None, writer.calls(schema, strict=False))

    assert writer.takes(writer.matcher(grammar), '<|tool_call>call:get{a:<|"|>a<|"|>,b:1}<tool_call|>')
    assert not writer.takes(writer.matcher(grammar), "<|tool_call>call:get{b:1}<tool_call|>")


@pytest.mark.parametrize("schema", [PET_REFERENCES[0], {"oneOf": PET_REFERENCES}])
def test_arguments_that_are_a_reference_or_a_union_keep_gemmas_notation(writer, schema):
    grammar = write_grammar(None, writer.calls(schema | {"$defs": PETS}, strict=False))

    texts = [f'<|tool_call>call:get{{kind:<|"|>{kind}<|"|>}}<tool_call|>' for kind in ("cat", "owl")]
    assert [writer.takes(writer.matcher(grammar), text) for text in texts] == [True, False]


def test_a_plain_pattern_holds_also_where_a_tool_is_not_strict(writer):
    schema = {"properties": {"a": STRING | {"pattern": r"^(?:[a-c\-]\d{1,2})+\.$"}}}
    grammar = write_grammar(None, writer.calls(schema, strict=False))

    texts = [f'<|tool_call>call:get{{a:"{value}"}}<tool_call|>' for value in ("a1.", "x1.")]
    assert [writer.takes(writer.matcher(grammar), text) for text in texts] == [True, False]


def test_schema_for_undeclared_keys_is_written_once_at_each_level(writer):
    schema = STRING
    for _ in range(40):
        schema = {"type": "object", "required": ["a", "b"], "additionalProperties": schema}

    assert len(write_grammar(None, writer.calls(schema)).source) < 20_000


def test_schema_that_unfolds_into_gigabytes_is_refused(writer):
    schema = {"type": [f"type{number}" for number in range(20_000)], "pattern": "x" * 200_000}

    with pytest.raises(RequestError, match="too many rules"):
        write_grammar(None, writer.calls({"properties": {"a": schema}}))


def test_only_a_sound_grammar_is_remembered():
    sound, broken = (write_grammar(StructuredOutputsParams(regex=text)).source for text in ("(a)", "(a"))

    try_grammar(sound)
    with pytest.raises(RequestError):
        try_grammar(broken)

    assert (has_passed(sound), has_passed(broken)) == (True, False)


def test_trials_share_a_process_and_outlive_its_death():
    def trial(text):
        try_grammar(write_grammar(StructuredOutputsParams(choice=[text])).source)
        return _idle_workers[-1]

    first = trial("one")
    assert trial("two") is first
    first.kill()
    first.wait()
    assert trial("three") is not first


def test_compiler_keeps_the_grammars_last_used(writer, monkeypatch):
    monkeypatch.setattr("snugllm._engine.grammar.compiler._KEPT_REPLICAS", 2)
    compiler = GrammarCompiler(Vocabulary(writer.tokenizer.to_json(), (EOS,)))
    sources = [write_grammar(StructuredOutputsParams(regex=letter)).source for letter in "abac"]

    compiled = [compiler.compile(source) for source in sources]

    assert [compiler.knows(source) for source in sources] == [True, False, True, True]
    assert compiled[0] is compiled[2]


def test_many_sequences_of_one_grammar_are_dealt_among_replicas_that_agree(writer, monkeypatch):
    monkeypatch.setattr("snugllm._engine.grammar.compiler._QUICK_SECONDS", 9)
    grammar = write_grammar(StructuredOutputsParams(regex="ab|cd|ef"))
    matchers = [writer.matcher(grammar) for _ in range(300)]
    for row, matcher in enumerate(matchers):
        matcher.advance(*writer.ids("ace"[row % 3]))

    masks = start_masks(list(enumerate(matchers)), room(matchers[0], 300))()

    assert 1 < len({matcher.compiled for matcher in matchers}) <= 16
    rows, tokens = np.unpackbits(masks.bits, axis=1, bitorder="little").nonzero()
    assert (rows.tolist(), tokens.tolist()) == (masks.rows.tolist(), writer.ids("bdf" * 100))


@pytest.mark.parametrize("count", [3, 300])
def test_a_token_that_is_not_taken_fails_only_its_own_matcher(writer, count):
    a, b, x = writer.ids("abx")
    grammar = write_grammar(StructuredOutputsParams(regex="a+b"))
    matchers = [writer.matcher(grammar) for _ in range(count)]
    rest = count - 2

    for token_ids in [[a]] * count, [[x], *[[a]] * (count - 1)]:
        advance_all(list(enumerate(matchers)), np.array(token_ids))
    assert [(m.taken, m.error is None) for m in matchers] == [(0, False), (1, True), *[(1, True)] * rest]

    advance_all(list(enumerate(matchers)), np.array([[a, a, a], [a, x, a], *[[a, b, REJECTED]] * rest]))
    assert [(m.taken, m.error is None) for m in matchers] == [(0, False), (1, False), *[(2, True)] * rest]


def test_grammar_that_is_slow_to_compile_has_one_replica(writer, monkeypatch):
    monkeypatch.setattr("snugllm._engine.grammar.compiler._QUICK_SECONDS", 0)
    grammar = write_grammar(StructuredOutputsParams(regex="slow"))

    assert len({writer.matcher(grammar).compiled for _ in range(40)}) == 1


def test_masks_through_drafts_are_those_of_the_tokens_one_by_one(writer):
    grammar = write_grammar(StructuredOutputsParams(json={"type": "array", "items": {"type": "string"}}))
    drafts = np.array([writer.ids('["a'), writer.ids("[x]"), [*writer.ids("[]"), 9999], [NO_DRAFT] * 3])
    matchers = [writer.matcher(grammar) for _ in drafts]

    ahead = masks_through_drafts(list(enumerate(matchers)), drafts, room(matchers[0], 16))

    assert sorted(ahead.rows) == [0, 1, 2, 3, 4, 5, 8, 9, 10, 12]
    for row in sorted(ahead.rows):
        matcher, (place,) = matchers[row // 4], np.flatnonzero(ahead.rows == row)
        if row % 4:
            matcher.advance(int(drafts[row // 4, row % 4 - 1]))
        alone = start_masks([(0, matcher)], room(matcher, 1))()
        assert (ahead.bits[place] == alone.bits).all()
        redirects = ahead.eos_redirects[ahead.eos_redirects[:, 0] == place]
        assert redirects[:, 1:].tolist() == alone.eos_redirects[:, 1:].tolist()


def test_either_a_call_or_the_answer(writer):
    grammar = write_grammar(StructuredOutputsParams(choice=["yes"]), writer.calls({}))

    texts = ["yes", "<|tool_call>call:get{}<tool_call|>", "no"]
    assert [writer.takes(writer.matcher(grammar), text) for text in texts] == [True, True, False]


def test_text_is_free_until_the_trigger(writer):
    (opener,) = writer.ids(GEMMA.opener)
    grammar = write_grammar(None, writer.calls({}), trigger=opener)

    texts = ["Hello", "Hello<|tool_call>call:get{}<tool_call|>", "Hello<|tool_call>call:put{}<tool_call|>"]
    assert [writer.takes(writer.matcher(grammar), text) for text in texts] == [True, True, False]


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]é"}, r"\d{2}/[a-c]é"),
        ({"choice": ["a", "a b", 'x"\\🙂']}, r'a|a b|x"\\🙂'),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= [0-9] | root'}, r"\(+[0-9]\)+"),
        ({"grammar": 'start: "x" N\nN: /[12]/'}, "x[12]"),
        ({"grammar": '?start: "x"'}, "x"),
        ({"grammar": r'root ::= "\u00e9ab\u0022\\u0041" [\U0001F600-\U0001F601]'}, r'éab"\\u0041[😀😁]'),
        ({"choice": ["\x7f"]}, "\x7f"),
        ({"json": '{"type": "array", "const": [1, 2]}'}, r"\[1, ?2\]"),
        ({"json": {"const": {"a": 1}}, "disable_any_whitespace": True}, '{"a":1}'),
        ({"json": {"const": [1]}, "whitespace_pattern": "\n"}, r"\[\n?1\n?\]\n?"),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
)
def test_each_form_of_structured_output(writer, form, pattern):
    grammar = write_grammar(StructuredOutputsParams(**form))

    for seed in range(8):
        assert re.fullmatch(pattern, writer.write(grammar, seed))


def test_a_budget_closes_a_thought_even_through_drafts_and_each_later_one_at_once(writer):
    opener, closer, x = writer.ids("<|channel><channel|>x")
    matcher = writer.matcher(NO_GRAMMAR, Thought(opener, closer, (EOS,), has_begun=True, budget=2))

    ahead = masks_through_drafts([(0, matcher)], np.array([[x, x, x]]), room(matcher, 4))

    assert ahead.rows.tolist() == [2] and writer.allowed(matcher) is None
    for tokens in [x, x], [closer, x, x, x, opener]:
        for token in tokens:
            assert matcher.advance(token) is None
        assert set(writer.allowed(matcher)) == {closer}


def test_grammar_begins_after_the_thought(writer):
    opener, closer, yes = writer.ids("<|channel><channel|>y")
    grammar = write_grammar(StructuredOutputsParams(choice=["y"]))
    matcher = writer.matcher(grammar, Thought(opener, closer, (EOS,), has_begun=False))

    assert set(writer.allowed(matcher)) == {opener, yes}
    matcher.advance(opener)
    assert set(range(writer.size)) - set(writer.allowed(matcher)) == {EOS}
    for token in [*writer.ids("anything"), closer]:
        matcher.advance(token)
    assert set(writer.allowed(matcher)) == {yes}
    matcher.advance(yes)
    matcher.advance(EOS)
    assert writer.allowed(matcher) is None


@pytest.mark.parametrize(
    ("form", "named"),
    [
        ({"json": "{"}, "grammar cannot be used"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"oneOf": PET_REFERENCES, "$defs": PETS}}, "oneOf"),
        ({"json": {"pattern": "^(?!a)"}}, "look-around"),
        ({"json": {"minimum": float("nan")}}, "grammar cannot be used"),
        ({"regex": "(a"}, "regex"),
        ({"regex": "\ud800"}, "grammar cannot be used"),
        ({"grammar": "\n" * 200_000 + "nonsense"}, "GBNF"),
        ({"regex": "a" * (MAX_GRAMMAR_CHARACTERS + 1)}, str(MAX_GRAMMAR_CHARACTERS)),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "choice"),
        (
            {
                "grammar": "start: r0\n"
                + "".join(f'r{i}: r{i + 1} "x"\n' for i in range(20000))
                + 'r20000: "y"'
            },
            "deeply",
        ),
    ],
)
def test_bad_grammar_is_refused_in_one_line(form, named):
    with pytest.raises(RequestError, match=named) as refusal:
        try_grammar(write_grammar(StructuredOutputsParams(**form)).source)

    assert "\n" not in str(refusal.value)
