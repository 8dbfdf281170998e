"""Rewrites a JSON schema, as pydantic and zod write them, into keywords that llguidance can enforce."""

import json
import re
from collections.abc import Mapping
from typing import Any

from snugllm._frontend.text.json_schema import DEFINITIONS, Schema, follow_pointer, map_subschemas

_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ENFORCED = {"type", "enum", "const", "anyOf", "allOf", "$ref", *DEFINITIONS, *_BOUNDS}
_ENFORCED |= {"minLength", "maxLength", "pattern", "format", "items", "prefixItems", "minItems", "maxItems"}
_ENFORCED |= {"properties", "required", "additionalProperties", "patternProperties"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LARGEST_BOUND = 2**64
_MOST_REFERENCES_IN_A_ROW = 8

# The syntax that JSON Schema's regexes share with llguidance's: no look-around, \b or back-reference.
_ESCAPE = r"\\(?:[dDwWsSnrtfv]|[^\w<>]|x[0-9a-fA-F]{2}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|[pP]\{\w+\})"
_CLASS = rf"\[\^?+(?:{_ESCAPE}|[^\\\[\]])++\]"
_GROUP = r"\((?:\?:|\?P?<\w+>|(?!\?))"
_PLAIN_REGEX = re.compile(rf"(?:{_ESCAPE}|{_CLASS}|{_GROUP}|\{{\d+(?:,\d*)?\}}|[^\\\[({{])*+")


def enforceable(root: Schema, strict: bool) -> dict[str, Any]:
    """A `strict` schema keeps its meaning, so the compiler refuses what it cannot enforce of it.

    Any other loses those keywords, and then allows more.
    """

    def rewrite(schema: Any, _name: object = None) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        schema = _without_property_names(dict(schema), root)
        if isinstance(schema.get("oneOf"), list) and "anyOf" not in schema:
            options = _exclusive_options(schema, root) if strict else schema["oneOf"]
            if options is not None:
                del schema["oneOf"]
                schema["anyOf"] = options
        return map_subschemas(schema if strict else _loosened(schema, root), rewrite)

    rewritten: dict[str, Any] = rewrite(root)
    return rewritten


def _without_property_names(schema: dict[str, Any], root: Schema) -> dict[str, Any]:
    """The keys of a map become its properties, or its one pattern."""
    if "propertyNames" not in schema:
        return schema
    names = _resolved(schema["propertyNames"], root)
    limits = {key: names[key] for key in names.keys() & {*_ENFORCED, "not", "oneOf"} - {"type"}}
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    if not limits and schema["propertyNames"] is not False:
        return rest
    if rest.get("properties") or rest.get("patternProperties"):
        return schema
    value, closed = rest.get("additionalProperties", True), rest | {"additionalProperties": False}
    if (keys := _values(limits)) is not None:
        return closed | {"properties": dict.fromkeys(map(str, keys), value)}
    if limits.keys() == {"pattern"} and _is_plain_regex(limits["pattern"]):
        return closed | {"patternProperties": {limits["pattern"]: value}}
    if limits and limits.keys() <= {"minLength", "maxLength"}:
        lengths = f"{limits.get('minLength', 0)},{limits.get('maxLength', '')}"
        return closed | {"patternProperties": {f"^.{{{lengths}}}$": value}}
    return schema


def _exclusive_options(schema: Schema, root: Schema) -> list[Any] | None:
    """The options of a `oneOf`, if no value can fit two of them, so that `anyOf` means the same."""
    options = schema["oneOf"]
    resolved = [_resolved(option, root) for option in options]
    kinds = ["number" if one.get("type") == "integer" else one.get("type") for one in resolved]
    others = [kind for kind in kinds if kind != "object"]
    if not all(kind in _TYPES for kind in kinds) or len(set(others)) < len(others):
        return None
    objects = [one for one in resolved if one["type"] == "object"]
    if len(objects) < 2:
        return list(options)
    for tag in _tags(objects, root):
        if all(tag in (one.get("required") or ()) for one in objects):
            return list(options)
        # pydantic does not require a tag that has a default, though it cannot read an object without one.
        if "discriminator" in schema:
            return [{"allOf": [option, {"required": [tag]}]} for option in options]
    return None


def _tags(objects: list[Schema], root: Schema) -> list[str]:
    """The properties whose value tells the objects apart."""
    all_fields = [fields if isinstance(fields := one.get("properties"), dict) else {} for one in objects]
    tags = []
    for name in set(all_fields[0]).intersection(*all_fields):
        choices = [_values(_resolved(fields[name], root)) for fields in all_fields]
        values = [json.dumps(value) for some in choices for value in some or ()]
        if all(choices) and len(set(values)) == len(values):
            tags.append(name)
    return sorted(tags)


def _loosened(given: Schema, root: Schema) -> dict[str, Any]:
    schema = {key: value for key, value in given.items() if key in _ENFORCED and _is_sound(key, value, root)}
    if "patternProperties" in given and "patternProperties" not in schema:
        schema.pop("additionalProperties", None)
    declared = schema.pop("type", None)
    kinds = [str(kind).lower() for kind in (declared if isinstance(declared, list) else [declared])]
    if kinds and all(kind in _TYPES for kind in kinds):
        kinds += ["null"] * (given.get("nullable") is True and "null" not in kinds)
        schema["type"] = kinds if len(kinds) > 1 else kinds[0]
    return schema


def _is_sound(keyword: str, value: Any, root: Schema) -> bool:
    match keyword:
        case "pattern":
            return _is_plain_regex(value)
        case "patternProperties":  # the compiler takes several only where it can prove them disjoint
            return isinstance(value, Mapping) and len(value) == 1 and all(map(_is_plain_regex, value))
        case "format":
            return value in _FORMATS
        case "$ref":
            return follow_pointer(root, value) is not None
        case "enum" | "required" | "anyOf" | "allOf":
            return isinstance(value, list) and bool(value)
        case _ if keyword in _BOUNDS:
            return isinstance(value, int | float) and abs(value) <= _LARGEST_BOUND
    return value is not None or keyword == "const"


def _is_plain_regex(pattern: object) -> bool:
    return isinstance(pattern, str) and _PLAIN_REGEX.fullmatch(pattern) is not None


def _resolved(schema: Any, root: Schema) -> Schema:
    for _ in range(_MOST_REFERENCES_IN_A_ROW):
        if not isinstance(schema, Mapping) or (target := follow_pointer(root, schema.get("$ref"))) is None:
            break
        schema = target
    return schema if isinstance(schema, Mapping) else {}


def _values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None
