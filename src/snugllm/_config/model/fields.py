"""Typed access to a JSON file, so that a malformed one gives an error that names the field."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugllm._errors import ConfigError


@dataclass(frozen=True)
class Fields:
    """A JSON object. A null counts as absent, and a field with no default is required."""

    values: Mapping[str, Any]
    file: Path
    prefix: str = ""

    @staticmethod
    def read(file: Path) -> "Fields":
        try:
            values = json.loads(file.read_bytes())
        except OSError as error:
            raise ConfigError(f"Cannot read {file}: {error.strerror}. Give a whole model folder.") from error
        except ValueError as error:
            raise ConfigError(f"{file} is not valid JSON ({error}). Download it again.") from error
        if not isinstance(values, dict):
            raise ConfigError(f"{file} does not hold a JSON object. Download it again.")
        return Fields(values, file)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def overlaid(self, values: Mapping[str, Any]) -> "Fields":
        return Fields({**self.values, **values}, self.file, self.prefix)

    def invalid(self, name: str, expected: str) -> ConfigError:
        found = f"is {json.dumps(self.values[name]):.60}" if name in self else "is missing"
        return ConfigError(f"{self.prefix}{name} in {self.file} {found}. It must be {expected}.")

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(name, default)
        if type(value) is not int or value < least:
            raise self.invalid(name, f"a whole number of at least {least}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if not _is_positive(value):
            raise self.invalid(name, "a positive number")
        return float(value)

    def numbers(self, name: str, length: int) -> list[float]:
        value = self._get(name, None)
        if not isinstance(value, list) or len(value) != length or not all(map(_is_positive, value)):
            raise self.invalid(name, f"a list of {length} positive numbers")
        return value

    def counts(self, name: str, length: int) -> list[int]:
        value = self._get(name, None)
        if (
            not isinstance(value, list)
            or len(value) != length
            or any(type(n) is not int or n < 1 for n in value)
        ):
            raise self.invalid(name, f"a list of {length} whole numbers of at least 1")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool):
            raise self.invalid(name, "true or false")
        return value

    def text(self, name: str, default: str | None = None) -> str:
        value = self._get(name, default)
        if not isinstance(value, str):
            raise self.invalid(name, "a string")
        return value

    def texts(self, name: str) -> list[str]:
        """A list of strings, which is empty if absent."""
        value = self._get(name, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.invalid(name, "a list of strings")
        return value

    def choice(self, name: str, choices: tuple[str, ...], default: str) -> str:
        value = self.text(name, default)
        if value not in choices:
            raise self.invalid(name, f"one of: {', '.join(choices)}")
        return value

    def token_ids(self, name: str) -> tuple[int, ...]:
        """One id, or a list of them."""
        value = self._get(name, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.invalid(name, "a token id or a list of them")
        return tuple(ids)

    def section(self, name: str) -> "Fields":
        """A nested object, which is empty if absent."""
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return Fields(value, self.file, f"{self.prefix}{name}.")

    def _get(self, name: str, default: Any) -> Any:
        return self.values[name] if name in self else default


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
