"""Makes a batch's masks on other cores, while the engine's thread goes on with its own work."""

import os
import threading
import weakref
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain
from queue import SimpleQueue
from time import monotonic

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from snugllm._engine.grammar.matcher import ParserRows

_THREADS = 8
_LEAST_IN_BACKGROUND = 32  # fewer masks take no longer than waking a thread and hearing back from it
_LEAST_TOKENS_IN_PARALLEL = 128

_Job = tuple[Callable[[], float], SimpleQueue[None], SimpleQueue[float | BaseException]]


class MaskThreads:
    """The library's call blocks, though without the interpreter's lock. So a thread of ours makes it."""

    def __init__(self) -> None:
        self._one, self._all = LLExecutor(1), LLExecutor(min(_THREADS, os.cpu_count() or 1))
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        threading.Thread(target=_serve, args=[self._jobs], name="snugllm-masks", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def consume(self, parsers: list[tuple[LLMatcher, int]]) -> list[bool]:
        """Give each parser its token. Returns whether it took it."""
        if len(parsers) < _LEAST_TOKENS_IN_PARALLEL:
            return [parser.consume_token(token) for parser, token in parsers]
        return self._all.consume_token_par(parsers)

    def start(self, by_replica: Collection[ParserRows], bits: NDArray[np.uint8]) -> Callable[[], float]:
        """Returns a function that waits for the rows, and tells how many seconds they took.

        Each thread takes a stretch of the parsers, so threads seldom meet in a replica.
        """
        parsers = list(chain.from_iterable(by_replica))
        fill = partial(_fill, self._all if len(by_replica) > 1 else self._one, parsers, bits)
        if len(parsers) < _LEAST_IN_BACKGROUND:
            return partial(float, fill())
        begun, outcomes = SimpleQueue[None](), SimpleQueue[float | BaseException]()
        self._jobs.put((fill, begun, outcomes))
        begun.get()  # or else the thread would wait for the interpreter's lock until this one gave it up

        def wait() -> float:
            if isinstance(outcome := outcomes.get(), BaseException):
                raise outcome
            return outcome

        return wait


def _fill(executor: LLExecutor, parsers: ParserRows, bits: NDArray[np.uint8]) -> float:
    start = monotonic()
    fill_next_token_bitmask_par(executor, parsers, bits.view(np.int32))
    return monotonic() - start


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    for fill, begun, outcomes in iter(jobs.get, None):
        begun.put(None)
        try:
            outcomes.put(fill())
        except BaseException as error:
            outcomes.put(error)
        del fill  # which holds the masks' memory
