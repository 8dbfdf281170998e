"""Grammars for an engine in this process. The grammar library is imported when the first one comes."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from snugllm._engine.grammar.matcher import CompiledGrammar, Grammar, GrammarMatcher
from snugllm._errors import GrammarError
from snugllm._frontend.input_processor import TextFiles
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm._engine.grammar.compiler import GrammarCompiler

_COMPILING_THREADS = 8

Compiled = dict[str, CompiledGrammar | str]  # by source


def grammar_of(params: SamplingParams) -> Grammar | None:
    if params.structured_outputs is None:
        return None
    from snugllm._frontend.grammar.sources import write_grammar

    return write_grammar(params.structured_outputs)


class LocalGrammars:
    def __init__(self, files: TextFiles) -> None:
        self._files = files

    def compile_new(self, choices: Iterable[SequenceOutput]) -> Compiled:
        """Compile a batch's new grammars side by side. The result is for `compile`."""
        sources = dict.fromkeys(grammar.source for choice in choices if (grammar := choice.request.grammar))
        if len(new := [source for source in sources if not self._compiler.knows(source)]) < 2:
            return {}
        with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
            return dict(zip(new, pool.map(self._compiler.compile, new), strict=True))

    def compile(self, choices: Iterable[SequenceOutput], ready: Compiled | None = None) -> None:
        """Give each choice its matcher. Grammars that are `ready` are taken out of that."""
        for choice in choices:
            if (grammar := choice.request.grammar) is not None:
                compiled = (ready or {}).pop(grammar.source, None) or self._compiler.compile(grammar.source)
                if isinstance(compiled, str):
                    raise GrammarError(compiled)
                choice.matcher = GrammarMatcher(grammar, compiled, choice.request.thought)

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from snugllm._engine.grammar.compiler import GrammarCompiler

        vocabulary = self._files.vocabulary()
        assert vocabulary is not None  # no matcher is made without a tokenizer
        return GrammarCompiler(vocabulary)
