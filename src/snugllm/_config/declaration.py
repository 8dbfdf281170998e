"""How an option is declared. Its flag, its keyword, its YAML key and its check all follow from that.

    max_num_seqs: int | None = option(None, "the most sequences in one step", least=1)

The type is bool, int, float, str, `Sequence[str]`, `Mapping[str, Any]`, or another `Options` class, which is
given as a mapping. None always asks for the default.
"""

import difflib
import inspect
import math
import os
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from types import UnionType
from typing import Any, ClassVar, Self, Union, get_args, get_origin

from snugllm._errors import ConfigError

Rule = Callable[..., str | None]


@dataclass(frozen=True)
class Option:
    kind: type
    default: Any
    help: str
    choices: Collection[Any] = ()
    least: float = -math.inf
    most: float = math.inf
    words: Collection[str] = ()  # taken in place of a number, as "auto" is
    settle: Callable[[Any], Any] | None = None  # turns other spellings into the usual one, before the check
    short: str | None = None  # a second flag, such as -tp
    metavar: str | None = None  # what the help calls the value
    alone: bool = False  # the flag may stand without a value, which asks for the default
    secret: bool = False  # never printed
    guard: bool = False  # it protects the server, so a blank is a fault and never means the default

    def check(self, name: str, value: Any) -> Any:
        """The value in its usual spelling, or else a ConfigError that calls the option `name`."""
        if value is not None and self.settle is not None:
            value = self.settle(value)
        if value is None and self.default is not MISSING:
            return self.default
        if issubclass(self.kind, Options):
            return value if isinstance(value, self.kind) else self.kind.from_mapping(name, value)
        if self.choices and self.kind is str and not (isinstance(value, str) and value in self.choices):
            raise ConfigError(f"Unknown {name} {reprlib.repr(value)}. Use one of: {', '.join(self.choices)}.")
        if isinstance(value, str) and value in self.words:
            return value
        if (checked := self._typed(value)) is None:
            given = "" if self.secret else f", not {reprlib.repr(value)}"
            raise ConfigError(f"{name} must be {self._wanted()}{given}.")
        return checked

    def _typed(self, value: Any) -> Any:
        """None for a value that is not of this option's type and range."""
        if self.kind in (int, float):
            numbers: Any = Integral if self.kind is int else Real
            fits = type(value) is not bool and isinstance(value, numbers) and self.least <= value <= self.most
            return self.kind(value) if fits and value in (self.choices or [value]) else None
        if self.kind is str:
            return value if value == self.default == "" else _text(value)
        if self.kind is Sequence:
            items = tuple(map(_text, value if isinstance(value, list | tuple | set) else [value]))
            return None if None in items else items
        return value if isinstance(value, self.kind) else None

    def _wanted(self) -> str:
        if self.choices:
            return f"one of {', '.join(map(str, self.choices))}"
        wanted = _TYPE_NAMES[self.kind]
        if self.most < math.inf:
            wanted += f" from {self.least} to {self.most}"
        elif self.least > -math.inf:
            wanted += f" of at least {self.least}"
        return wanted + "".join(f', or "{word}"' for word in self.words)


_TYPE_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "text that is not blank",
    Sequence: "one or more words, none of them blank",
    Mapping: "a JSON object",
    list: "a list",
}


def option(default: Any, help: str, **details: Any) -> Any:
    """A field of an `Options` class. The details are `Option`'s. A default of MISSING makes it required."""
    given = {"default_factory": default.copy} if isinstance(default, dict) else {"default": default}
    metadata = {"default": default, "help": help, **details}
    return field(**given, repr=not details.get("secret"), metadata=metadata)


@dataclass(frozen=True)
class Options:
    """Checks itself when made, and settles on one spelling: `dtype="half"` reads back as "float16".

    A rule that spans several options is a function in `RULES`. Its parameters name them, and it returns the
    fault, if there is one.
    """

    RULES: ClassVar[Sequence[Rule]] = ()

    def __post_init__(self) -> None:
        for name, value in checked(declared(type(self)), vars(self), rules=self.RULES).items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_mapping(cls, name: str, given: object) -> Self:
        """The value of the option `name`, whose own settings are this class's options."""
        settings = declared(cls)
        if not isinstance(given, Mapping):
            raise ConfigError(
                f"{name} must be a JSON object with any of {', '.join(settings)}, not {reprlib.repr(given)}."
            )
        required = {key: None for key, setting in settings.items() if setting.default is MISSING}
        remedy = f"The settings are: {', '.join(settings)}."
        return cls(**checked(settings, {**required, **given}, lambda key: f"{name}.{key}", remedy))


def declared(cls: type[Options]) -> dict[str, Option]:
    return {entry.name: Option(_kind(entry.type), **entry.metadata) for entry in fields(cls)}


def checked(
    options: Mapping[str, Option],
    given: Mapping[str, Any],
    spell: Callable[[str], str] = str,
    remedy: str = "`snugllm serve --help` lists those that are.",
    faults: Sequence[str] = (),
    rules: Sequence[Rule] = (),
) -> dict[str, Any]:
    """One error names every fault, with those found earlier. `spell` writes a name as the user did."""
    values, faults = {}, list(faults)
    for name, value in given.items():
        if name not in options:
            faults.append(unsupported(spell(name), list(map(spell, options)), remedy))
            continue
        try:
            values[name] = options[name].check(spell(name), value)
        except ConfigError as error:
            faults.append(str(error))
    sound = {name: option.default for name, option in options.items() if name not in given} | values
    for rule in rules:  # one that reads a faulty option, or another class's, cannot be judged
        names = inspect.signature(rule).parameters
        if names.keys() <= sound.keys() and (fault := rule(*(sound[name] for name in names))):
            faults.append(fault)
    if faults:
        raise ConfigError(" ".join(faults))
    return values


def unsupported(name: object, known: Sequence[str], remedy: str) -> str:
    similar = difflib.get_close_matches(str(name), known, n=1, cutoff=0.8)
    advice = f"Did you mean {similar[0]}?" if similar else remedy
    return f"{repr(str(name))[1:-1]:.80} is not supported. {advice}"


def _kind(hint: Any) -> type:
    """`int` for `int | None`, and `Sequence` for `Sequence[str]`."""
    first = get_args(hint)[0] if get_origin(hint) in (Union, UnionType) else hint
    kind: type = get_origin(first) or first
    return kind


def _text(value: object) -> str | None:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return text if isinstance(text, str) and text.strip() else None
