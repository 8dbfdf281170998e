"""What follows from declaring an option."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, replace
from pathlib import Path

import pytest

from snugllm._cli.flags import add_option_flags
from snugllm._cli.parsing import Parser, standard_spelling
from snugllm._config.declaration import Options, option
from snugllm._errors import ConfigError


@dataclass(frozen=True)
class Inner(Options):
    source: str = option(MISSING, "required")
    depth: int = option(3, "has a range", least=1, most=8)


@dataclass(frozen=True)
class Outer(Options):
    room: int | None = option(None, "100% a size", least=1, short="-m")
    share: float = option(0.5, "a share", least=0, most=1)
    mode: str = option("a", "a choice", choices=("a", "b"))
    fast: bool = option(True, "a switch")
    keys: Sequence[str] = option((), "a list", secret=True)
    inner: Inner | None = option(None, "a mapping")


def from_flags(*words):
    parser = Parser()
    add_option_flags(parser, "options", Outer)
    assert "100% a size" in parser.format_help()
    return Outer(**vars(parser.parse_args(standard_spelling(words))))


def test_flags_and_keywords_give_the_same_options():
    wanted = Outer(2048, 1.0, "b", False, ("x", "y"), Inner("here", 2))
    usual = ["-m", "2K", "--share", "1", "--mode", "b", "--no-fast", "--keys", "x", "y"]

    assert from_flags(*usual, "--inner", '{"source": "here", "depth": 2}') == wanted
    assert from_flags(*usual, "--inner.source", "here", "--inner.depth=2") == wanted
    assert Outer(2048, 1, "b", False, ["x", "y"], {"source": Path("here"), "depth": 2}) == wanted
    assert replace(wanted) == wanted


def test_none_asks_for_the_default():
    assert Outer(None, None, None, None, None, None) == Outer() == from_flags()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"room": 0}, "room must be an integer of at least 1, not 0"),
        ({"room": True}, "room must be an integer"),
        ({"room": 1.5}, "room must be an integer"),
        ({"share": float("nan")}, "share must be a number from 0 to 1"),
        ({"mode": ["a"]}, "Unknown mode .* Use one of: a, b"),
        ({"fast": "no"}, "fast must be true or false"),
        ({"inner": 4}, "inner must be a JSON object with any of source, depth"),
        ({"inner": {}}, "inner.source must be text"),
        ({"inner": {"source": "s", "depht": 1}}, "inner.depht is not supported. Did you mean inner.depth"),
        ({"room": 0, "share": 2}, "room must .* share must"),
    ],
)
def test_a_bad_value_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        Outer(**given)


def test_a_secret_is_never_printed():
    with pytest.raises(ConfigError) as refusal:
        Outer(keys=["hidden", ""])

    assert "hidden" not in f"{refusal.value} {Outer(keys='hidden')}"
