"""Keeps a client's text from being read as control tokens, so that a fetched page cannot forge a turn.

A template makes one string of its own markers and the client's text. So before it runs, a guard is put into
each marker that the text spells, or might spell once it is joined to other text:

    Hi<turn|>   ->   Hi<GUARDturn|>

The tokenizer looks for control tokens first, and then splits the rest at each guard, which it drops. The
model thus reads every character that was typed, in ordinary tokens.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

# Digits pass unchanged through a template's filters and a tokenizer's normalizer. No client can guess these.
GUARD = str(10**17 + secrets.randbelow(9 * 10**17))

_END = r"\s*+\Z"  # a template may trim the whitespace
_SLICE = 2**16  # characters; a search keeps the interpreter to itself, so a long text is guarded in parts


def drop_guards_when_encoding(backend: tokenizers.Tokenizer) -> None:
    split, own = pre_tokenizers.Split(GUARD, "removed"), backend.pre_tokenizer
    backend.pre_tokenizer = split if own is None else pre_tokenizers.Sequence([split, own])


def without_guards(text: str) -> str:
    return text.replace(GUARD, "")


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        tails = _by_first_character(token for token in tokens if re.match(r"[^\w\s].", token))
        # Case is ignored since a template may change it, as Gemma 4's does with a schema's types.
        starts = [f"{re.escape(first)}(?={_any_of(tails[first], (), or_start=True)})" for first in tails]
        self._start = re.compile("|".join(starts) or "(?!)", re.IGNORECASE)
        all_tails = [tail for some in tails.values() for tail in some]
        self._needless_guard = re.compile(f"{GUARD}(?!{_any_of(all_tails, tails.keys())})")

    def guard(self, value: Any) -> Any:
        """A copy with guards in all its strings, keys included."""
        if isinstance(value, str):
            if len(value) <= _SLICE:
                return self._start.sub(_with_guard, value)
            return "".join(
                self.guard(value[start : start + _SLICE]) for start in range(0, len(value), _SLICE)
            )
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        return [self.guard(item) for item in value] if isinstance(value, list | tuple) else value

    def settle(self, rendered: str) -> str:
        """Only guards that break a whole token stay, so that all other text gets its usual tokens."""
        return self._needless_guard.sub("", rendered)


def _with_guard(first_character: re.Match[str]) -> str:
    return first_character[0] + GUARD


def _by_first_character(words: Iterable[str]) -> dict[str, list[str]]:
    tails = defaultdict(list)
    for word in words:
        tails[word[0]].append(word[1:])
    return tails


def _any_of(words: list[str], guarded: Collection[str], or_start: bool = False) -> str:
    """A pattern in the shape of a trie, whose time does not grow with the number of words.

    A guard may follow the `guarded` characters. With `or_start`, the text may end partway through a word.
    """
    if "" in words:
        return ""
    branches = [
        re.escape(first) + f"(?:{GUARD})?" * (first in guarded) + _any_of(tails, guarded, or_start)
        for first, tails in _by_first_character(words).items()
    ]
    return f"(?:{'|'.join(branches + [_END] * or_start)})"
