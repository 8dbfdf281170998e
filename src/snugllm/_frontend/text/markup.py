"""How each family of models marks its thoughts and its tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol


@dataclass(frozen=True)
class ThoughtSyntax:
    opener: str
    closer: str
    invitation: str  # a prompt without this token asks for no thought
    label: str = ""  # follows the opener, and is no part of the thought
    recurs: bool = False  # whether a thought may come after content


@dataclass(frozen=True)
class CallSyntax:
    opener: str
    closer: str
    header: re.Pattern[str]  # from the opener to the bracket that opens the arguments; group 1 is the name
    lead: str  # how a header begins, by which a call without its opener is known
    never_in_header: str  # characters that show such text to be prose
    quote: str | None = None  # encloses strings, which then have no escapes. None where calls are JSON


_THINK_TAGS = ThoughtSyntax("<think>", "</think>", invitation="<|im_start|>")

# Under the names of vLLM's --reasoning-parser and --tool-call-parser.
THOUGHT_SYNTAXES = {
    "gemma4": ThoughtSyntax("<|channel>", "<channel|>", "<|think|>", label="thought\n", recurs=True),
    "qwen3": _THINK_TAGS,
    "deepseek_r1": _THINK_TAGS,
}
CALL_SYNTAXES = {
    "gemma4": CallSyntax(
        "<|tool_call>",
        "<tool_call|>",
        re.compile(r"\s*(?:(?:call)?:\s*)?([^\s{(<]+)\s*[{(]"),
        lead="call:",
        never_in_header=" \t\n",
        quote='<|"|>',
    ),
    "hermes": CallSyntax(
        "<tool_call>",
        "</tool_call>",
        re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'),
        lead='{"name"',
        never_in_header="}",
    ),
}


class Thinking(Enum):
    """Where a prompt leaves the model."""

    NO = auto()
    INVITED = auto()
    BEGUN = auto()


class _Vocabulary(Protocol):
    all_special_ids: list[int]

    def token_id(self, token: str | None) -> int | None: ...


class Markup:
    """One model's syntaxes: those that are named, or else those whose markers its tokenizer has."""

    def __init__(
        self, tokenizer: _Vocabulary, reasoning_parser: str | None = None, tool_call_parser: str | None = None
    ) -> None:
        self._id = tokenizer.token_id
        known_thoughts = (s for s in THOUGHT_SYNTAXES.values() if self._id(s.opener) is not None)
        known_calls = (s for s in CALL_SYNTAXES.values() if self._id(s.opener) is not None)
        self.thoughts = THOUGHT_SYNTAXES[reasoning_parser] if reasoning_parser else next(known_thoughts, None)
        self.calls = CALL_SYNTAXES[tool_call_parser] if tool_call_parser else next(known_calls, None)
        self._special_ids = frozenset(tokenizer.all_special_ids)

    def thinking(self, prompt: Sequence[int]) -> Thinking:
        if self.thoughts is None:
            return Thinking.NO
        opener, closer = self._id(self.thoughts.opener), self._id(self.thoughts.closer)
        for token in reversed(prompt):
            if token in (opener, closer):
                return Thinking.BEGUN if token == opener else Thinking.NO
            if token in self._special_ids:  # the start of this turn
                break
        return Thinking.INVITED if self._id(self.thoughts.invitation) in prompt else Thinking.NO
