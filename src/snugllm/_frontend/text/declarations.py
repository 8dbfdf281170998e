"""Checks tools, and rewrites their schemas for a template that reads only a few keywords.

Gemma 4's templates know a description, one type, the enum of a string, `nullable`, `items`, `properties`
and `required`. pydantic and zod also write references, unions and maps, whose fields would be lost. What
can be said in the template's keywords is. The rest goes into the description, as JSON.
"""

import json
from collections.abc import Mapping
from typing import Any

from snugllm._frontend.text.chat_messages import Message, refuse
from snugllm._frontend.text.json_schema import DEFINITIONS, Schema, follow_pointer, map_subschemas

# References can double a schema's size at each level. Past this, a repeated one only points back.
_MOST_REPEATED_CHARACTERS = 2**14
_SHOWN_FOR = {"enum": "string", "items": "array", "properties": "object"}
_NEVER_SHOWN = {"anyOf", "oneOf", "allOf", "not", "if", "then", "else", "dependentSchemas", "prefixItems"}
_NEVER_SHOWN |= {"contains", "additionalProperties", "patternProperties", "propertyNames", "$ref"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def read_tools(tools: object) -> list[Message]:
    if not isinstance(tools, list | tuple | None):
        refuse("tools", "a list", tools)
    return [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]


def _read_tool(tool: object, place: str) -> Message:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        refuse(place, "a function with a name", tool)
    if not isinstance(function.get("parameters"), Mapping | None):
        refuse(f"{place}.function.parameters", "a JSON schema", function["parameters"])
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def with_flat_schema(tool: Message) -> Message:
    function = dict(tool["function"])
    if not (given := function.get("parameters")):
        return tool
    schema = _flatten(_Inliner(given).inline({"type": "object", **given}, "the arguments"))
    # The template reads the function's description, but not that of its parameters.
    own, further = str(function.get("description", "")), schema.pop("description", "")
    if further not in own:
        function["description"] = _sentences(own, further)
    return {**tool, "function": function | {"parameters": schema | {"type": "object"}}}


class _Inliner:
    """Replaces each reference by what it points to."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._first_places = {"#": "the arguments"}
        self._open = {"#"}
        self._room = _MOST_REPEATED_CHARACTERS

    def inline(self, schema: Any, place: str) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        own = {key: value for key, value in schema.items() if key not in DEFINITIONS}
        own = map_subschemas(own, lambda inner, name: self.inline(inner, name or place))
        target = follow_pointer(self._root, own.get("$ref"))
        if isinstance(target, Mapping):
            own = _merge(self._inline_target(own.pop("$ref"), target, place), own)
        if isinstance(parts := own.get("allOf"), list) and all(isinstance(part, dict) for part in parts):
            for part in own.pop("allOf"):
                if any(key in own and key in part for key in _NEVER_SHOWN):  # one would replace the other
                    own.setdefault("allOf", []).append(part)
                else:
                    own = _merge(part, own)
        return own

    def _inline_target(self, pointer: str, target: Schema, place: str) -> Any:
        if pointer in self._first_places:
            self._room -= len(_to_json(target)) if self._room > 0 and pointer not in self._open else 0
            if self._room <= 0 or pointer in self._open:
                kind = {"type": target["type"]} if "type" in target else {}
                return kind | {"description": f"Has the same schema as {self._first_places[pointer]}."}
        self._first_places.setdefault(pointer, place)
        self._open.add(pointer)
        inlined = self.inline(target, place)
        self._open.remove(pointer)
        return inlined


def _merge(base: Schema, own: Schema) -> dict[str, Any]:
    merged = {**base, **own}
    for key in base.keys() & own.keys():
        first, second = base[key], own[key]
        if key == "description" and first != second:
            merged[key] = _sentences(second, first)
        elif key == "required" and isinstance(first, list) and isinstance(second, list):
            merged[key] = first + [name for name in second if name not in first]
        elif key == "properties" and isinstance(first, dict) and isinstance(second, dict):
            shared = [n for n in first if isinstance(first[n], dict) and isinstance(second.get(n), dict)]
            merged[key] = first | second | {name: _merge(first[name], second[name]) for name in shared}
    return merged


def _flatten(given: Any) -> dict[str, Any]:
    """The schema of one property, which has no references left."""
    schema = _simplify_union(dict(given)) if isinstance(given, Mapping) else {}
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    kinds = _types(schema)
    if "null" in kinds and len(kinds) > 1:
        schema["nullable"] = True
        kinds.remove("null")
    if kinds:
        schema["type"] = " | ".join(kinds)
    if not isinstance(schema.get("required", []), list):
        del schema["required"]

    unseen = {key: schema.pop(key) for key in list(schema) if _is_unseen(schema, key)}
    if unseen:
        schema["description"] = _sentences(schema.get("description", ""), f"Schema: {_to_json(unseen)}")
    if isinstance(items := schema.get("items"), dict) and "properties" in items:  # all else there is shown
        schema["items"] = items | {"properties": _flatten_properties(items)}
    if schema.get("type") == "object":  # without properties, the template would take keywords for them
        schema["properties"] = _flatten_properties(schema)
    return schema


def _flatten_properties(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return {name: _flatten(one) for name, one in properties.items()} if isinstance(properties, dict) else {}


def _simplify_union(schema: dict[str, Any]) -> dict[str, Any]:
    """A union with null is `nullable`, and a union of plain values is an enum."""
    keyword = "anyOf" if "anyOf" in schema else "oneOf"
    options = schema.get(keyword)
    if not isinstance(options, list) or not all(isinstance(option, dict) for option in options):
        return schema
    rest = {key: value for key, value in schema.items() if key != keyword}
    others = [option for option in options if option.get("type") != "null" or "description" in option]
    if len(others) < len(options):
        rest["nullable"] = True
    if len(others) == 1 and not any(key in rest and key in others[0] for key in _NEVER_SHOWN):
        return _simplify_union(_merge(others[0], rest))
    values = [option.get("enum") or [option.get("const")] for option in others]
    if all(option.keys() - {"type"} in ({"enum"}, {"const"}) for option in others) and others:
        return rest | {"enum": [value for some in values for value in some]}
    kinds = [kind for option in others for kind in _types(option)]
    if "type" not in rest and all(map(_types, others)):
        rest["type"] = list(dict.fromkeys(kinds))
    return rest if all(option.keys() == {"type"} for option in others) else rest | {keyword: others}


def _types(schema: Schema) -> list[str]:
    """Those that are declared, or else those that the other keywords imply."""
    if declared := schema.get("type"):
        return [str(kind).lower() for kind in (declared if isinstance(declared, list) else [declared])]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return list(dict.fromkeys(_TYPES.get(type(value), "null") for value in values))
    return [kind for key, kind in _SHOWN_FOR.items() if key in schema][:1]


def _is_unseen(schema: Schema, key: str) -> bool:
    value = schema[key]
    if key in _SHOWN_FOR:
        return schema.get("type") != _SHOWN_FOR[key] or (key == "items" and isinstance(value, list))
    says_nothing = not value or value is True or (key, value) == ("propertyNames", {"type": "string"})
    return key in _NEVER_SHOWN and not says_nothing


def _sentences(*texts: object) -> str:
    return "\n".join(str(text) for text in texts if text)


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
