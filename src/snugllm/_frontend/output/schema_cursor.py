"""Follows a tool's schema through its arguments, to know what each value should be."""

from collections.abc import Iterator, Mapping
from typing import Any

from snugllm._frontend.text.json_schema import Schema, follow_pointer

_MOST_OPTIONS = 256  # of one value, which also ends a cycle of references


class SchemaCursor:
    """A key of None stands for a list's item."""

    def __init__(self, root: Schema) -> None:
        self.keys = frozenset(_property_names(root))  # at any depth
        self._root = root
        self._path = [self._options([root])]  # what each open bracket may be

    def enter(self, key: str | None) -> None:
        self._path.append(self._at(key))

    def leave(self) -> None:
        self._path.pop()

    def types(self, key: str | None) -> set[str]:
        """Those that the value may have. It is empty where the schema does not say."""
        options = self._at(key)
        declared = [option.get("type") for option in options]
        if not all(declared):
            return set()
        return {str(kind) for some in declared for kind in (some if isinstance(some, list) else [some])}

    def _at(self, key: str | None) -> list[Schema]:
        inner = []
        for outer in self._path[-1]:
            fields = outer.get("properties")
            if outer.get("type") == "null":
                continue
            if key is None:
                inner.append(True if "prefixItems" in outer else outer.get("items", True))
            elif isinstance(fields, Mapping) and key in fields:
                inner.append(fields[key])
            elif "patternProperties" in outer or "additionalProperties" not in outer:
                inner.append(True)
            else:
                inner.append(outer["additionalProperties"])
        return self._options(inner)

    def _options(self, schemas: list[Any]) -> list[Schema]:
        """Without references and unions."""
        options: list[Schema] = []
        for _ in range(_MOST_OPTIONS):
            if not schemas:
                return options
            schema = schemas.pop()
            if not isinstance(schema, Mapping):
                options += [] if schema is False else [{}]
            elif "$ref" in schema:
                schemas.append(follow_pointer(self._root, schema["$ref"]))
            elif (
                isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list) and "type" not in schema
            ):
                schemas += union
            else:
                options.append(schema)
        return [{}]


def _property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, Mapping):
        if isinstance(properties := schema.get("properties"), Mapping):
            yield from properties
        schema = list(schema.values())
    for inner in schema if isinstance(schema, list) else ():
        yield from _property_names(inner)
