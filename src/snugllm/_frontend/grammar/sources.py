"""Writes the grammars for structured output and for forced tool calls."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from snugllm._engine.grammar.matcher import Grammar, describe_failure
from snugllm._errors import GrammarError, RequestError
from snugllm._frontend.grammar.enforceable import enforceable
from snugllm._frontend.grammar.rules import Rules, literal, with_layout
from snugllm._frontend.grammar.trial import gbnf_to_lark
from snugllm._frontend.grammar.typed_arguments import TypedArguments
from snugllm._frontend.text.markup import CallSyntax
from snugllm.sampling_params import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 2**20
_OPEN_ENDED = {"$ref", "allOf", "anyOf", "oneOf", "propertyNames"}
# The library's own test for this takes quadratic time on blank lines.
_LARK = re.compile(r"^[ \t]*(?:%llguidance\b|\??start\s*:)", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\\\|\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})")


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]
    strict: bool  # whether a keyword that cannot be enforced is an error


@dataclass(frozen=True)
class Calls:
    """The tool calls that a reply may be made of."""

    functions: Sequence[Function]
    syntax: CallSyntax
    token_id: Callable[[str], int | None]
    several: bool


def write_grammar(
    answer: StructuredOutputsParams | None, calls: Calls | None = None, trigger: int | None = None
) -> Grammar:
    """A grammar that takes either the answer or the calls."""
    try:
        grammars = [] if answer is None else [{"name": "answer", **_answer(answer)}]
        if calls is not None:
            grammars.insert(0, {"name": "calls", "lark_grammar": _calls(calls, or_answer=bool(grammars))})
        source = json.dumps({"grammars": grammars}, allow_nan=False)
    except RequestError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise GrammarError(describe_failure(str(error))) from None
    _check_size(source)
    quote = calls.token_id(calls.syntax.quote) if calls and calls.syntax.quote else None
    return Grammar(source, trigger, is_data=calls is not None or "json_schema" in grammars[0], quote=quote)


def _check_size(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(
            f"A schema or grammar may have {MAX_GRAMMAR_CHARACTERS} characters at most. Shorten it."
        )
    return text


def _answer(params: StructuredOutputsParams) -> dict[str, Any]:
    if params.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(_check_size(params.regex), 'd')}/"}
    if params.choice is not None:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(literal, params.choice))}"}
    if params.grammar is not None:
        text = _check_size(params.grammar)
        is_lark = _LARK.search(text)
        return {"lark_grammar": text if is_lark else gbnf_to_lark(_GBNF_ESCAPE.sub(_unescaped, text))}
    schema = {"type": "object"} if params.json_object else params.json
    if isinstance(schema, str):
        schema = json.loads(_check_size(schema))
    if not isinstance(schema, Mapping):
        raise GrammarError("A JSON schema must be an object.")
    layout: dict[str, Any] = {}
    if params.whitespace_pattern is not None:
        layout = {"whitespace_pattern": params.whitespace_pattern}
    if layout or params.disable_any_whitespace:
        layout |= {"item_separator": ",", "key_separator": ":"}
    return {"json_schema": with_layout(enforceable(schema, strict=True), **layout)}


def _unescaped(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of a Unicode escape, which makes it another character."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _calls(calls: Calls, or_answer: bool) -> str:
    def marker(text: str) -> str:
        token = calls.token_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    _check_size(json.dumps([function.parameters for function in calls.functions]))
    syntax, rules, bodies = calls.syntax, Rules(), []
    for function in calls.functions:
        schema = {**function.parameters, "type": "object"}
        if not schema.keys() & _OPEN_ENDED:  # a function takes no arguments but those it declares
            schema.setdefault("additionalProperties", False)
        schema = enforceable(schema, function.strict)
        if syntax.quote is None:
            header = f'\n{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
            arguments = rules.json(schema, function.strict)
            bodies.append(" ".join([literal(header), arguments, literal("}\n")]))
        else:
            # Quotes that are no token could not be told from the text between them.
            native = calls.token_id(syntax.quote) is not None
            typed = TypedArguments(rules, schema, marker(syntax.quote), function.strict)
            arguments = typed.rule() if native else rules.json(schema, function.strict)
            bodies.append(f"{literal(f'call:{function.name}')} {arguments}")
    call = rules.add(f"{marker(syntax.opener)} ({' | '.join(bodies)}) {marker(syntax.closer)}")
    between = "" if syntax.quote else literal("\n")
    start = f"{call} ({between} {call})*" if calls.several else call
    return rules.text(f"{start} | @answer" if or_answer else start)
