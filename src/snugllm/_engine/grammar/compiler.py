"""Compiles grammars for one vocabulary, with llguidance."""

import os
import threading
from collections import OrderedDict

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from snugllm._engine.grammar.matcher import CompiledGrammar, Vocabulary, describe_failure

_CACHED_GRAMMARS = 64
_MASK_THREADS = 4  # most masks are a copy of the one before, which more threads only slow
_CLOSERS = '"}],'


class GrammarCompiler:
    """Making one holds the interpreter's lock, for a second or two with a large vocabulary.

    Compiling does not hold it, so it can run in a thread beside the engine.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._end_ids = vocabulary.end_ids
        self._executor = LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))
        self._kept: OrderedDict[str, CompiledGrammar | str] = OrderedDict()  # by source, the last used last
        self._keeping = threading.Lock()
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, eos_token=list(vocabulary.end_ids))
        except ValueError as error:  # the model can still serve requests that have no grammar
            self._tokenizer = describe_failure(f"llguidance cannot read this model's tokenizer ({error})")

    def knows(self, source: str) -> bool:
        """Whether `compile` would return at once."""
        return source in self._kept

    def compile(self, source: str) -> CompiledGrammar | str:
        """The grammar, or else why it cannot be used."""
        try:
            result = self._kept.get(source) or self._compile(source)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # which is how a panic in the library arrives
            result = describe_failure(str(error))
        with self._keeping:
            self._kept[source] = result
            self._kept.move_to_end(source)
            if len(self._kept) > _CACHED_GRAMMARS:
                self._kept.popitem(last=False)
        return result

    def _compile(self, source: str) -> CompiledGrammar | str:
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        parser = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        parser.compute_bitmask()  # the first mask is the dearest, and copies inherit its work
        if parser.is_error():
            return describe_failure(parser.get_error())
        closer_ids = tuple(token for closer in _CLOSERS for token in self._tokenizer.greedy_tokenize(closer))
        mask_bytes = -(-self._tokenizer.vocab_size // 32) * 4  # the library writes words of 32 bits
        return CompiledGrammar(parser, self._end_ids, closer_ids, mask_bytes, self._fill_masks)

    def _fill_masks(self, parsers: list[tuple[LLMatcher, int]], bits: NDArray[np.uint8]) -> None:
        fill_next_token_bitmask_par(self._executor, parsers, bits.view(np.int32))
