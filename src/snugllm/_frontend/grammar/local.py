"""Grammars for an engine in this process. The grammar library is imported when the first one comes."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from snugllm._engine.grammar.matcher import Grammar, GrammarMatcher
from snugllm._errors import GrammarError
from snugllm._frontend.input_processor import TextFiles
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm._engine.grammar.compiler import GrammarCompiler


def grammar_of(params: SamplingParams) -> Grammar | None:
    if params.structured_outputs is None:
        return None
    from snugllm._frontend.grammar.sources import write_grammar

    return write_grammar(params.structured_outputs)


class LocalGrammars:
    def __init__(self, files: TextFiles) -> None:
        self._files = files

    def compile(self, choices: Iterable[SequenceOutput]) -> None:
        for choice in choices:
            if (grammar := choice.request.grammar) is not None:
                if isinstance(compiled := self._compiler.compile(grammar.source), str):
                    raise GrammarError(compiled)
                choice.matcher = GrammarMatcher(grammar, compiled, choice.request.thought)

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from snugllm._engine.grammar.compiler import GrammarCompiler

        vocabulary = self._files.vocabulary()
        assert vocabulary is not None  # no matcher is made without a tokenizer
        return GrammarCompiler(vocabulary)
