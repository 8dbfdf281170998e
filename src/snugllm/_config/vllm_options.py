"""Reads options as a script for vLLM gives them. vllm_options.toml says what becomes of each."""

import logging
import reprlib
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from snugllm._config.declaration import Options, checked, declared

logger = logging.getLogger(__name__)

TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
ALIASES: dict[str, str] = TABLE["aliases"]


class Row(NamedTuple):
    """An option of vLLM's that is not ours."""

    shape: str  # "switches", "values" or "lists"
    refused: bool  # or else skipped with a notice
    why: str
    harmless: Sequence[Any] = ()

    def refuses(self, value: object) -> bool:
        return self.refused and value is not False and value not in (None, "", [], (), {}, *self.harmless)


ROWS = {
    name: Row(shape, kind == "refused", group["why"], group.get("harmless", {}).get(name, ()))
    for kind in ("skipped", "refused")
    for group in TABLE[kind]
    for shape in ("switches", "values", "lists")
    for name in group.get(shape, ())
}
_SERVER_ONLY = dict.fromkeys(TABLE["server_only"], Row("values", False, "only a server needs it"))
_SERVER_ONLY |= dict.fromkeys(
    ("data_parallel_size", "data_parallel_size_local"),
    Row("values", True, "Only `snugllm serve` runs replicas", [1]),
)


def read_options(
    given: Mapping[str, Any],
    *classes: type[Options],
    spell: Callable[[str], str] = str,
    faults: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """The checked values for each class. One error names every fault, and one notice all that is skipped."""
    ours = {name: option for cls in classes for name, option in declared(cls).items()}
    rows = {name: row for name, row in (ROWS | _SERVER_ONLY).items() if name not in ours}
    kept: dict[str, Any] = {}
    skipped: dict[str, list[str]] = {}
    faults = list(faults)
    for name, value in _in_rows(_without_aliases(given), rows):
        if (row := rows.get(name)) is None:
            kept[name] = value
        elif not row.refused:
            skipped.setdefault(row.why, []).append(spell(name))
        elif row.refuses(value):
            shown = "" if value is True or isinstance(value, Mapping) else f"={reprlib.repr(value)}"
            faults.append(f"{spell(name)}{shown} is not supported. {row.why}.")
    values = checked(ours, kept, spell, faults=faults, rules=[rule for cls in classes for rule in cls.RULES])
    if skipped:
        logger.info("No effect: %s.", "; ".join(f"{', '.join(n)} ({why})" for why, n in skipped.items()))
    return [{name: values[name] for name in values.keys() & declared(cls)} for cls in classes]


def _without_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {name: value for name, value in given.items() if name not in ALIASES}
    for alias in given:
        if alias in ALIASES and given[alias] is not None:
            name, _, key = ALIASES[alias].partition(".")
            if not key:
                renamed[name] = given[alias]
            elif isinstance(settings := renamed.get(name) or {}, Mapping):
                renamed[name] = {**settings, key: given[alias]}
    return renamed


def _in_rows(given: Mapping[str, Any], rows: Mapping[str, Row]) -> Iterator[tuple[str, Any]]:
    """A choice or a setting that has a row of its own comes apart from its option."""
    for name, value in given.items():
        if isinstance(value, str) and f"{name}={value}" in rows:
            yield f"{name}={value}", True
        elif isinstance(value, Mapping):
            yield from ((f"{name}.{key}", value[key]) for key in value if f"{name}.{key}" in rows)
            yield name, {key: value[key] for key in value if f"{name}.{key}" not in rows}
        else:
            yield name, value
