"""Follows one sequence through its grammar. Importing this does not import the grammar library."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic, thread_time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from snugllm._step import Ints, TokenMasks

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from snugllm._engine.grammar.threads import MaskThreads

ParserRows = list[tuple["LLMatcher", int]]  # each with the row that its mask goes to

# Masks take microseconds. An ambiguous grammar's take ever longer, and the whole batch waits for them.
_SLOW_MASK_SECONDS = 0.02
_MOST_SLOW_SECONDS = 1.0
_TIMING_ROUNDS = 8  # over which a slow batch's masks are timed one by one, so that most stay parallel


@dataclass(frozen=True)
class Vocabulary:
    """What a compiler needs to know of a tokenizer."""

    tokenizer_json: str
    end_ids: tuple[int, ...]


@dataclass(frozen=True)
class Grammar:
    source: str  # in llguidance's JSON form
    trigger: int | None = None  # if set, the output is free until this token, which begins the grammar
    is_data: bool = False  # whether it is made of strings, lists and objects
    quote: int | None = None  # the token that encloses its strings, if they have one of their own


@dataclass(frozen=True)
class Thought:
    """A thought that may come before the grammar begins, or that has a budget."""

    opener: int
    closer: int
    banned: tuple[int, ...]  # tokens that would end it in any other way
    has_begun: bool
    budget: int | None = None  # after this many tokens within thoughts, only the closer may come


# For a sequence that is free but for its thought's budget. No token triggers it.
NO_GRAMMAR = Grammar('{"grammars": [{"lark_grammar": "start: /./"}]}', trigger=-1)


@dataclass(frozen=True, eq=False)
class CompiledGrammar:
    parser: "LLMatcher"  # at the grammar's start; each sequence advances a copy
    end_ids: tuple[int, ...]
    closer_ids: tuple[int, ...]  # the first of these that JSON allows brings it nearer to its end
    mask_bytes: int  # of a row of bits, which has one for each token
    threads: "MaskThreads"  # shared by all grammars of one compiler


class _Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    UNTRIGGERED = auto()
    BOUND = auto()
    RELEASED = auto()  # past its end token, as ignore_eos allows


_FREE = _Phase.UNTRIGGERED, _Phase.RELEASED


class GrammarMatcher:
    """One sequence's place in its grammar."""

    def __init__(self, grammar: Grammar, compiled: CompiledGrammar, thought: Thought | None = None) -> None:
        self.grammar = grammar
        self.compiled = compiled
        self.error: str | None = None
        self.taken = 0  # of the last step's tokens, before any error
        self._thought = thought
        self._parser: LLMatcher | None = None
        # The same parser, while it alone decides and nothing is timed. That is the usual case, kept short.
        self._plain_parser: LLMatcher | None = None
        self._is_timed = False
        self._last_timed = 0.0
        self._slow_seconds = 0.0
        self._in_thought, self._thought_tokens = thought is not None and thought.has_begun, 0
        self._must_close = thought is not None and thought.has_begun and thought.budget == 0
        if grammar.trigger is not None:
            self._phase = _Phase.UNTRIGGERED
        elif thought is None:
            self._phase = _Phase.BOUND
        else:
            self._phase = _Phase.THINKING if thought.has_begun else _Phase.MAY_THINK

    def advance(self, token: int) -> str | None:
        """Take the token that was sampled. Returns the error, if the grammar cannot go on."""
        phase, thought = self._phase, self._thought
        if self.error or phase is _Phase.RELEASED:
            return self.error
        if thought and thought.budget is not None and phase is not _Phase.BOUND:
            self._spend(token, thought, thought.budget)
        if thought and phase is _Phase.THINKING:
            self._phase = _Phase.BOUND if token == thought.closer else phase
        elif thought and phase is _Phase.MAY_THINK and token == thought.opener:
            self._phase = _Phase.THINKING
        elif phase is not _Phase.UNTRIGGERED or token == self.grammar.trigger:
            parser = self._own_parser()
            if token in self.compiled.end_ids and parser.is_accepting():
                self._phase = _Phase.RELEASED
            elif parser.consume_token(token):
                self._phase = _Phase.BOUND
            else:
                self._fail(parser.get_error())
        self._update_plain()
        return self.error

    def fork(self) -> "GrammarMatcher":
        """A copy to try drafts on."""
        fork = copy(self)
        fork._parser = self._parser and self._parser.deep_copy()
        fork._update_plain()
        return fork

    def _update_plain(self) -> None:
        is_plain = self._phase is _Phase.BOUND and not (self._must_close or self._is_timed or self.error)
        self._plain_parser = self._parser if is_plain else None

    def _fail(self, cause: str) -> None:
        self.error, self._plain_parser = describe_failure(cause), None

    def _spend(self, token: int, thought: Thought, budget: int) -> None:
        if token == thought.closer or token in thought.banned:
            self._in_thought = False
        elif self._in_thought:
            self._thought_tokens += 1
        else:
            self._in_thought = token == thought.opener
        self._must_close = self._in_thought and self._thought_tokens >= budget

    def _own_parser(self) -> "LLMatcher":
        """Copied only now, so that a request holds no parser while it waits in the queue."""
        if self._parser is None:
            self._parser = self.compiled.parser.deep_copy()
        return self._parser

    def _timed_mask(self) -> NDArray[np.uint8]:
        start = thread_time()
        mask = np.frombuffer(self._own_parser().compute_bitmask(), np.uint8)
        seconds = thread_time() - start
        self._is_timed, self._last_timed = seconds > _SLOW_MASK_SECONDS, monotonic()
        self._slow_seconds += seconds * self._is_timed
        if self._slow_seconds > _MOST_SLOW_SECONDS:
            self._fail("it is too slow to follow. Make it less ambiguous")
        return mask

    def _amend(self, bits: NDArray[np.uint8], place: int) -> None:
        """Add to its row what the grammar itself knows nothing of."""
        thought = self._thought
        if thought and self._must_close:
            bits[place] = 0
            bits[place, thought.closer // 8] = 1 << thought.closer % 8
        elif thought and self._phase is _Phase.THINKING:
            bits[place] = 0xFF
            for token in thought.banned:
                bits[place, token // 8] &= 0xFF ^ 1 << token % 8
        elif (parser := self._own_parser()).is_error():
            self._fail(parser.get_error())
            bits[place] = 0xFF  # the row still needs a token, though it is dropped
        elif thought and self._phase is _Phase.MAY_THINK:
            bits[place, thought.opener // 8] |= 1 << thought.opener % 8


def advance_all(matchers: Sequence[tuple[int, GrammarMatcher]], token_ids: Ints) -> None:
    """Give each matcher its row of a step's result."""
    rows = token_ids.tolist()
    plain: list[GrammarMatcher] = []
    parsers: list[tuple[LLMatcher, int]] = []
    for row, matcher in matchers:
        tokens, parser = rows[row], matcher._plain_parser
        if parser and len(tokens) == 1 and tokens[0] >= 0 and tokens[0] not in matcher.compiled.end_ids:
            plain.append(matcher)
            parsers.append((parser, tokens[0]))
        else:
            matcher.taken = sum(matcher.advance(token) is None for token in tokens if token >= 0)
    if plain:
        for matcher, taken in zip(plain, plain[0].compiled.threads.consume(parsers), strict=True):
            matcher.taken = taken
            if not taken:
                matcher._fail(matcher._own_parser().get_error())


def start_masks(
    matchers: Sequence[tuple[int, GrammarMatcher]], bits: NDArray[np.uint8]
) -> Callable[[], TokenMasks]:
    """Returns a function that waits for the tokens that each matcher allows next. None may advance till then.

    Each matcher comes with its row, and free rows get no mask. A large batch's masks take megabytes, so they
    are written in place, to the first rows of `bits`.
    """
    rows: list[int] = []
    masked: list[GrammarMatcher] = []
    by_replica: defaultdict[CompiledGrammar, ParserRows] = defaultdict(list)
    for row, matcher in matchers:
        if (parser := matcher._plain_parser) is not None:
            by_replica[matcher.compiled].append((parser, len(rows)))
        elif matcher.error or (matcher._phase in _FREE and not matcher._must_close):
            continue
        elif matcher._phase is _Phase.THINKING or matcher._must_close:
            pass  # `_amend` writes the whole row
        elif matcher._is_timed:
            bits[len(rows)] = matcher._timed_mask()[: bits.shape[1]]
        else:
            by_replica[matcher.compiled].append((matcher._own_parser(), len(rows)))
        rows.append(row)
        masked.append(matcher)
    bits = bits[: len(rows)]
    wait = masked[0].compiled.threads.start(by_replica.values(), bits) if by_replica else None

    def finish() -> TokenMasks:
        redirects = _eos_redirects(masked)
        if wait and wait() > _SLOW_MASK_SECONDS:
            _time_some([masked[place] for parsers in by_replica.values() for _, place in parsers])
        for place, matcher in enumerate(masked):
            if (parser := matcher._plain_parser) is None or parser.is_error():
                matcher._amend(bits, place)
        return TokenMasks(np.array(rows, np.int32), bits, redirects(bits))

    return finish


def _eos_redirects(matchers: Sequence[GrammarMatcher]) -> Callable[[NDArray[np.uint8]], Ints]:
    """A model that wants to stop too early closes what it has open, and does not ramble in a string.

    Only what is returned needs the masks.
    """
    bound = _Phase.BOUND
    places = [place for place, m in enumerate(matchers) if m.grammar.is_data and m._phase is bound]
    if not places:
        return lambda _: np.empty((0, 3), np.int32)
    ends, closers = matchers[0].compiled.end_ids, matchers[0].compiled.closer_ids
    # A row's first allowed choice wins. Where that is the end itself, there is nothing to redirect.
    choices = np.empty((len(places), 2 + len(closers)), np.int32)
    choices[:] = ends[0], ends[0], *closers
    choices[:, 1] = [matchers[place].grammar.quote or ends[0] for place in places]
    rows = np.array(places, np.int32)
    cells, shifts = rows[:, None] * matchers[0].compiled.mask_bytes + (choices >> 3), choices & 7

    def given(bits: NDArray[np.uint8]) -> Ints:
        first = (bits.take(cells) >> shifts & 1).argmax(axis=1)
        (open_rows,) = first.nonzero()
        redirects = np.empty((len(open_rows), len(ends), 3), np.int32)
        redirects[..., 0], redirects[..., 1] = rows[open_rows, None], ends
        redirects[..., 2] = choices[open_rows, first[open_rows], None]
        return redirects.reshape(-1, 3)

    return given


def _time_some(matchers: list[GrammarMatcher]) -> None:
    """The next step works these out alone, to find a grammar that is to blame."""
    for matcher in sorted(matchers, key=lambda m: m._last_timed)[: -(-len(matchers) // _TIMING_ROUNDS)]:
        matcher._is_timed, matcher._plain_parser = True, None


def describe_failure(cause: str) -> str:
    """The library's message goes on to quote the grammar, line by line."""
    lines = [line.strip() for line in cause[:4000].splitlines() if "|" not in line[:8] and line.strip(" ^")]
    return f"The grammar cannot be used: {' '.join(lines)[:400].rstrip('.')}."
