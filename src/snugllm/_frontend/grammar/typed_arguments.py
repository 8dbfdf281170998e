"""The grammar of a call's arguments in Gemma 4's own notation, from their JSON schema.

A model writes best what it was trained on: bare keys in alphabetical order, and a token for the quote.
Parts of a schema that need more than that are left to the JSON compiler, since the parser reads JSON too.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from snugllm._frontend.grammar.rules import Rules, literal
from snugllm._frontend.text.json_schema import DEFINITIONS, follow_pointer

_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "discriminator"}
_NOTES |= set(DEFINITIONS)
_KEYWORDS = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_INNER_REFERENCE = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')
_BARE_KEY = r"[A-Za-z_$][A-Za-z0-9_.$-]*"
_DECLARED_BARE_KEY = r"[\w$@.-]+"


class TypedArguments:
    def __init__(self, rules: Rules, schema: Mapping[str, Any], quote: str, strict: bool) -> None:
        self._rules, self._root, self._quote, self._strict = rules, schema, quote, strict
        self._definitions = {key: schema[key] for key in DEFINITIONS if isinstance(schema.get(key), dict)}
        self._references: dict[str, str] = {}
        self._any: str | None = None

    def rule(self) -> str:
        if _INNER_REFERENCE.search(json.dumps(self._root)):  # a part of such a schema cannot stand alone
            return self._rules.json(self._root, self._strict)
        return self._value(dict(self._root))

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return self._anything() if schema is True else self._as_json({"allOf": [schema]})
        keywords, kind = schema.keys() - _NOTES, schema.get("type")
        if not keywords:
            return self._anything()
        if keywords in ({"type", "$ref"}, {"type", "anyOf"}) and self._repeats_type(schema):
            keywords.remove("type")
        if keywords == {"$ref"} and (rule := self._reference(schema["$ref"])):
            return rule
        if keywords == {"anyOf"} and _is_list(schema["anyOf"], object):
            return self._either([self._value(option) for option in schema["anyOf"]])
        if keywords - {"type"} in ({"enum"}, {"const"}):
            values = schema["enum"] if "enum" in schema else [schema["const"]]
            if _is_list(values, str):
                return self._either([self._quoted(value) for value in values])
        if _is_list(kind, str):
            return self._either(
                [self._value(schema | {"type": one}) for one in dict.fromkeys(schema["type"])]
            )
        if isinstance(kind, str) and kind in _KEYWORDS and keywords - {"type"} <= _KEYWORDS[kind]:
            body = {"string": self._string, "array": self._array, "object": self._object}[kind](schema)
            if body is not None:
                return self._rules.add(body)
        return self._as_json(schema)

    def _repeats_type(self, schema: Mapping[str, Any]) -> bool:
        """Whether its target, or each of its options, has that type anyway."""
        options = schema.get("anyOf", [{"$ref": schema.get("$ref")}])
        if not _is_list(options, dict):
            return False
        targets = [follow_pointer(self._root, option.get("$ref")) or option for option in options]
        return all(isinstance(target, dict) and target.get("type") == schema["type"] for target in targets)

    def _string(self, schema: Mapping[str, Any]) -> str | None:
        if (bounds := _bounds(schema, "minLength", "maxLength")) is None:
            return None
        return f"{self._quote} /(?s:.{_repeat(*bounds)})/ {self._quote}"

    def _array(self, schema: Mapping[str, Any]) -> str | None:
        bounds, items = _bounds(schema, "minItems", "maxItems"), schema.get("items", True)
        if bounds is None or bounds[1] in (0, 1) or isinstance(items, list):
            return None
        (least, most), item = bounds, self._value(items)
        several = f'{item} ("," {item}){_repeat(max(least - 1, 0), most and most - 1)}'
        return f'"[" ({several}){"" if least else "?"} "]"'

    def _object(self, schema: Mapping[str, Any]) -> str | None:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(properties, dict) or not (required == [] or _is_list(required, str)):
            return None
        others, needed = schema.get("additionalProperties", True), set(required)
        if not properties and not needed:
            return '"{" "}"' if others is False else self._map(self._value(others))
        # Built from the last key back: `rest` is what may follow a key, and `starts` how the first may be.
        rest, starts = "", list[str]()
        undeclared = self._value(others or True) if needed - properties.keys() else ""
        for key in sorted(properties.keys() | needed, key=lambda key: (key.lower(), key), reverse=True):
            name = literal(f"{key}:") if re.fullmatch(_DECLARED_BARE_KEY, key) else f'{self._quoted(key)} ":"'
            pair = f"{name} {self._value(properties[key]) if key in properties else undeclared}"
            if key in needed:
                starts.clear()
            starts.append(f"{pair} {rest}")
            rest = self._rules.add(f'("," {pair}){"" if key in needed else "?"} {rest}')
        return f'"{{" ({" | ".join(starts)}){"" if needed else "?"} "}}"'

    def _map(self, value: str) -> str:
        pair = f'(/{_BARE_KEY}/ | {self._value({"type": "string"})}) ":" {value}'
        return f'"{{" ({pair} ("," {pair})*)? "}}"'

    def _anything(self) -> str:
        if self._any is None:
            self._any = self._rules.reserve()
            kinds = ["string", "number", "boolean", "null", "array", "object"]
            self._rules.define(self._any, self._value({"type": kinds}))
        return self._any

    def _reference(self, pointer: object) -> str | None:
        if not isinstance(pointer, str):
            return None
        if pointer not in self._references:
            section, _, name = pointer.removeprefix("#/").partition("/")
            if name not in self._definitions.get(section, ()):
                return None
            rule = self._references[pointer] = self._rules.reserve()
            self._rules.define(rule, self._value(self._definitions[section][name]))
        return self._references[pointer]

    def _as_json(self, schema: dict[str, Any]) -> str:
        schema = {key: value for key, value in schema.items() if key not in _NOTES}
        if '"$ref"' in json.dumps(schema):
            schema |= self._definitions
        return self._rules.json(schema, self._strict)

    def _either(self, options: list[str]) -> str:
        return self._rules.add(" | ".join(options))

    def _quoted(self, text: str) -> str:
        return f"{self._quote} {literal(text) if text else ''} {self._quote}"


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _bounds(schema: Mapping[str, Any], low: str, high: str) -> tuple[int, int | None] | None:
    least, most = schema.get(low, 0), schema.get(high)
    sound = type(least) is int and least >= 0 and (most is None or (type(most) is int and most >= least))
    return (least, most) if sound else None


def _repeat(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"
