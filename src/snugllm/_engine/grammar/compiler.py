"""Compiles grammars for one vocabulary, with llguidance.

A parser shares its lexer with all its copies, and holds that lexer's lock while it makes a mask. Threads
that meet at the lock are slower than one thread alone. So a grammar that many sequences follow is compiled
several times over, and the sequences are dealt among these *replicas*.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from time import thread_time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from snugllm._engine.grammar.matcher import CompiledGrammar, Vocabulary, describe_failure
from snugllm._engine.grammar.threads import MaskThreads

_KEPT_REPLICAS = 512  # of all grammars together: twice a full batch by default, at about 150 KiB each
_MOST_REPLICAS = 16  # of one
_USES_IN_A_ROW = 8  # of one replica, before the next has its turn
_QUICK_SECONDS = 0.02  # a grammar that takes longer is compiled only once
_CLOSERS = '"}],'


@dataclass
class _Kept:
    replicas: list[CompiledGrammar | str]
    is_quick: bool
    uses: int = 0


class GrammarCompiler:
    """Making one holds the interpreter's lock, for a second or two with a large vocabulary.

    Compiling does not hold it, so it can run in a thread beside the engine.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._end_ids = vocabulary.end_ids
        self._threads = MaskThreads()
        self._kept: OrderedDict[str, _Kept] = OrderedDict()  # by source, the last used last
        self._keeping = threading.Lock()
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, eos_token=list(vocabulary.end_ids))
        except ValueError as error:  # the model can still serve requests that have no grammar
            self._tokenizer = describe_failure(f"llguidance cannot read this model's tokenizer ({error})")

    def knows(self, source: str) -> bool:
        """Whether `compile` would return at once, or after a quick replica."""
        return source in self._kept

    def compile(self, source: str) -> CompiledGrammar | str:
        """The grammar for one more request, or else why it cannot be used."""
        if (kept := self._kept.get(source)) is None:
            start = thread_time()
            first = self._try_to_compile(source)
            kept = _Kept([first], not isinstance(first, str) and thread_time() - start < _QUICK_SECONDS)
        turn = kept.uses // _USES_IN_A_ROW % _MOST_REPLICAS if kept.is_quick else 0
        if is_new := turn >= len(kept.replicas):
            kept.replicas.append(self._try_to_compile(source))
        with self._keeping:
            self._kept[source] = kept
            self._kept.move_to_end(source)
            if is_new or not kept.uses:
                self._forget_oldest()
            kept.uses += 1
        return kept.replicas[turn]

    def _forget_oldest(self) -> None:
        excess = sum(len(kept.replicas) for kept in self._kept.values()) - _KEPT_REPLICAS
        while excess > 0:
            excess -= len(self._kept.popitem(last=False)[1].replicas)

    def _try_to_compile(self, source: str) -> CompiledGrammar | str:
        try:
            return self._compile(source)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # which is how a panic in the library arrives
            return describe_failure(str(error))

    def _compile(self, source: str) -> CompiledGrammar | str:
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        parser = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        parser.compute_bitmask()  # the first mask is the dearest, and copies inherit its work
        if parser.is_error():
            return describe_failure(parser.get_error())
        closer_ids = tuple(token for closer in _CLOSERS for token in self._tokenizer.greedy_tokenize(closer))
        mask_bytes = -(-self._tokenizer.vocab_size // 32) * 4  # the library writes words of 32 bits
        return CompiledGrammar(parser, self._end_ids, closer_ids, mask_bytes, self._threads)
