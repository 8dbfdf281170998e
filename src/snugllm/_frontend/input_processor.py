"""Checks a prompt and its sampling options, and turns them into engine requests."""

import logging
import math
import operator
import random
import reprlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from snugllm._config import hub
from snugllm._config.model.spec import ModelSpec
from snugllm._config.options import EngineOptions
from snugllm._engine.grammar.matcher import NO_GRAMMAR, Grammar, Thought, Vocabulary
from snugllm._engine.media_limits import MediaLimits
from snugllm._engine.messages import EngineRequest
from snugllm._engine.validation import RequestLimits, validate_request
from snugllm._errors import RequestError
from snugllm._frontend.defaults import GenerationDefaults, read_defaults, read_eos_ids
from snugllm._frontend.media.media_reader import MediaReader, Prompt
from snugllm._frontend.media.parts import Attachment
from snugllm._frontend.output.reply_parser import ReplyFormat
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._frontend.text.markup import Markup, Thinking
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._step import Adapter, Media, Sampling
from snugllm.sampling_params import SamplingParams

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextFiles:
    """The model's files that the engine itself never reads. They load in a moment, so they go first."""

    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    media: MediaReader
    eos_ids: tuple[int, ...]

    @classmethod
    def load(
        cls,
        options: EngineOptions,
        overrides: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> "TextFiles":
        """`overrides` stand in for entries of generation_config.json, and `chat_template` for the model's."""
        folder = hub.fetch(options.model, options.revision, what="config", download_dir=options.download_dir)
        defaults = read_defaults(folder, options.generation_config, overrides)
        media = MediaReader(folder, options)
        if defaults.params:
            logger.info("Sampling defaults from generation_config.json: %s", defaults.params)
        tokenizer = None if options.skip_tokenizer_init else _load_tokenizer(options)
        return cls(tokenizer, defaults, media, read_eos_ids(folder, tokenizer, chat_template))

    def vocabulary(self) -> Vocabulary | None:
        """What grammars are compiled for."""
        if self.tokenizer is None:
            return None
        end_ids = tuple(token for token in self.eos_ids if token < len(self.tokenizer))
        return Vocabulary(self.tokenizer.to_json(), end_ids)


class InputProcessor:
    """Nothing that passes here can harm the engine."""

    def __init__(
        self,
        options: EngineOptions,
        files: TextFiles,
        spec: ModelSpec,
        max_model_len: int,
        markup: Markup | None = None,
        media: MediaLimits | None = None,
    ) -> None:
        self.max_model_len = max_model_len
        self.vocab_size = spec.vocab_size
        self.default_params = files.defaults.params
        self._tokenizer = files.tokenizer
        self._markup = markup or (None if files.tokenizer is None else Markup(files.tokenizer))
        self._vocabulary = range(spec.vocab_size)
        self._seeds = random.Random(_drawn_seed() if options.seed == -1 else options.seed)
        self._limits = RequestLimits(
            spec.vocab_size, max_model_len, options.max_logprobs, media or MediaLimits()
        )
        self._media = files.media
        self._eos_ids = [token for token in files.eos_ids if token in self._vocabulary]
        self._banned = {t: -math.inf for t in files.defaults.suppressed_token_ids if t in self._vocabulary}

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("Text needs a tokenizer. Send token ids, or leave skip_tokenizer_init off.")
        return self._tokenizer

    @property
    def markup(self) -> Markup:
        return self._markup or Markup(self.tokenizer)

    def attach(
        self, prompt: Iterable[Any], attachments: Sequence[Attachment], settings: object, salt: object = None
    ) -> Prompt:
        """Read a prompt's media, which may take seconds. `settings` are its `mm_processor_kwargs`."""
        limits = self._limits.media
        return self._media.attach(
            _as_token_ids(prompt), attachments, settings, salt, limits, self.max_model_len
        )

    def choices(
        self,
        request_id: str,
        prompt: Iterable[Any],
        params: SamplingParams,
        cache_salt: object = None,
        grammar: Grammar | None = None,
        form: ReplyFormat | None = None,
        media: tuple[Media, ...] = (),
        adapter: Adapter | None = None,
    ) -> list[SequenceOutput]:
        """The `params.n` sequences that answer a prompt of token ids.

        `grammar` is written by the caller, from `params.structured_outputs` or from tools. `form` says
        what else than text the reply may hold.
        """
        token_ids = _as_token_ids(prompt)
        if not isinstance(cache_salt, str | None):
            raise RequestError(f"cache_salt must be a string, not {reprlib.repr(cache_salt)}.")
        tokenizer = self.tokenizer if params.stop else self._tokenizer if params.detokenize else None
        room = self.max_model_len - len(token_ids)
        max_tokens = min(params.max_tokens or room, room)
        # Sample 1 of seed 7 must not repeat sample 0 of seed 8, so seeds are drawn and not counted up.
        seeds = self._seeds if params.seed is None else random.Random(str(params.seed))
        plain_eos = self._eos_ids[0] if self._eos_ids and not params.ignore_eos else None

        sampling = self._sampling(params, max_tokens)
        validate_request(
            EngineRequest(request_id, token_ids, max_tokens, sampling, media=media), self._limits
        )
        budget = params.thinking_token_budget
        if budget is not None and budget + 1 >= max_tokens:  # it cannot be reached, and masks cost speed
            budget = None
        thought = None if grammar is None and budget is None else self._thought(token_ids, budget)
        grammar = NO_GRAMMAR if thought and grammar is None else grammar
        salt = cache_salt and ascii(cache_salt)  # a lone surrogate cannot be sent to another process

        choices = []
        for index in range(params.n):
            scores = None if index else params.prompt_logprobs
            own = replace(sampling, seed=seeds.getrandbits(63), prompt_logprobs=scores)
            request = EngineRequest(
                f"{request_id}-{index}",
                token_ids,
                max_tokens,
                own,
                salt,
                grammar,
                media,
                thought,
                adapter=adapter,
            )
            choices.append(SequenceOutput(request, params, tokenizer, plain_eos, form))
        return choices

    def _thought(self, prompt: Sequence[int], budget: int | None) -> Thought | None:
        """The thought that may follow this prompt."""
        markup, token_id = self.markup, self.tokenizer.token_id
        if markup.thoughts is None or (thinking := markup.thinking(prompt)) is Thinking.NO:
            return None
        opener, closer = token_id(markup.thoughts.opener), token_id(markup.thoughts.closer)
        if opener is None or closer is None:
            if budget is not None:
                raise RequestError(
                    "This model's thoughts take no budget, since their markers are not single tokens. "
                    "Leave it out, or make it as large as max_tokens."
                )
            return None
        call = token_id(markup.calls.opener) if markup.calls else None
        banned = (*self._eos_ids, *([] if call is None else [call]))
        return Thought(opener, closer, banned, has_begun=thinking is Thinking.BEGUN, budget=budget)

    def _sampling(self, params: SamplingParams, max_tokens: int) -> Sampling:
        return Sampling(
            temperature=params.temperature,
            top_k=params.top_k if params.top_k in self._vocabulary else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=(params.logit_bias or {}) | self._banned,
            stop_token_ids=frozenset(params.stop_token_ids or ()).union(
                () if params.ignore_eos else self._eos_ids
            ),
            min_tokens=min(params.min_tokens, max_tokens),
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )


def _load_tokenizer(options: EngineOptions) -> Tokenizer:
    folder = hub.fetch(*options.tokenizer_source, what="tokenizer", download_dir=options.download_dir)
    return Tokenizer(folder, options.allow_control_tokens)


def _drawn_seed() -> int:
    seed = secrets.randbits(63)
    logger.info("Requests that bring no seed draw theirs from --seed %d.", seed)
    return seed


def _as_token_ids(prompt: Iterable[Any]) -> list[int]:
    """A copy made of plain integers, also from a NumPy array or a tensor."""
    try:
        return list(map(operator.index, prompt))
    except TypeError:
        raise RequestError(f"Token ids must be a list of integers, not {reprlib.repr(prompt)}.") from None
