"""Grammars for an engine in this process. The grammar library is imported when the first one comes."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from snugllm._errors import RequestError
from snugllm._frontend.choice import Choice
from snugllm._frontend.intake import TextFiles
from snugllm._grammar.guide import Grammar
from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm._grammar.compiler import GrammarCompiler


def grammar_of(params: SamplingParams) -> Grammar | None:
    if params.structured_outputs is None:
        return None
    from snugllm._grammar.sources import write_grammar

    return write_grammar(params.structured_outputs)


class LocalGrammars:
    def __init__(self, files: TextFiles) -> None:
        self._files = files

    def compile(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            if (guide := choice.request.guide) is not None:
                self._compiler.prepare(guide)
                if guide.error:
                    raise RequestError(guide.error)

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from snugllm._grammar.compiler import GrammarCompiler

        vocabulary = self._files.vocabulary()
        assert vocabulary is not None  # no guide is made without a tokenizer
        return GrammarCompiler(vocabulary)
