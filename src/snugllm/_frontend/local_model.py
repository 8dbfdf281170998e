"""What `LLM` and `AsyncLLM` share: an engine in the caller's process, and the reading of its prompts."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from snugllm._config.options import EngineOptions, PromptOptions
from snugllm._config.vllm_options import read_options
from snugllm._engine.engine import Engine
from snugllm._errors import RequestError
from snugllm._frontend.adapters.local import LocalAdapters
from snugllm._frontend.grammar.local import LocalGrammars, grammar_of
from snugllm._frontend.input_processor import InputProcessor, TextFiles
from snugllm._frontend.media import parts
from snugllm._frontend.output.reply_parser import ReplyFormat
from snugllm._frontend.output.request_output import LocalRequest
from snugllm._frontend.text.markup import Thinking
from snugllm._frontend.text.template_file import read_template
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._logging import set_up_logging
from snugllm._step import Adapter, Media
from snugllm.inputs import TokensPrompt
from snugllm.sampling_params import SamplingParams


class LocalModel:
    def __init__(self, model: str | PathLike[str], options: Mapping[str, Any]) -> None:
        set_up_logging()
        of_engine, of_prompts = read_options({"model": model, **options}, EngineOptions, PromptOptions)
        settings, prompting = EngineOptions(**of_engine), PromptOptions(**of_prompts)
        settings.export_token()
        self._chat_template = read_template(prompting.chat_template)
        files = TextFiles.load(settings, prompting.override_generation_config, self._chat_template)
        self._engine = Engine(settings)
        weakref.finalize(self, self._engine.close).atexit = False
        files.media.load_processors()
        limits = self._engine.limits
        self._processor = InputProcessor(
            settings, files, self._engine.spec, limits.max_model_len, media=limits.media
        )
        self._grammars = LocalGrammars(files)
        self._adapters = LocalAdapters(settings)
        self._request_numbers = itertools.count()

    def get_tokenizer(self) -> Tokenizer:
        """The tokenizer, with the `encode`, `decode` and `apply_chat_template` of a transformers one."""
        return self._processor.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends."""
        return SamplingParams(**self._processor.default_params)

    def _prepare(
        self, prompt: object, params: SamplingParams, adapter: Adapter | None, is_chat: bool = False
    ) -> LocalRequest:
        """Its grammar is still to be compiled."""
        fields = _prompt_fields(prompt)
        text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if token_ids is None:
            if not isinstance(text, str):
                raise RequestError("A prompt needs text under 'prompt', or ids under 'prompt_token_ids'.")
            token_ids = self._processor.tokenizer.encode(text)
        request_id = str(next(self._request_numbers))
        salt = fields.get("cache_salt")
        media: tuple[Media, ...] = ()
        attachments, settings = (
            parts.in_data(fields.get("multi_modal_data")),
            fields.get("mm_processor_kwargs"),
        )
        if attachments or settings:
            token_ids, media = self._processor.attach(token_ids, attachments, settings, salt)
        form = self._chat_format(token_ids, params) if is_chat else None
        choices = self._processor.choices(
            request_id, token_ids, params, salt, grammar_of(params), form, media, adapter
        )
        return LocalRequest(request_id, text, choices)

    def _chat_format(self, prompt: Sequence[int], params: SamplingParams) -> ReplyFormat:
        """The text keeps its thought and its calls, but no stop string fires within them."""
        markup = self._processor.markup
        in_thought = markup.thinking(prompt) is Thinking.BEGUN
        verbatim = params.structured_outputs is not None
        return ReplyFormat(markup.thoughts, markup.calls, in_thought=in_thought, verbatim=verbatim)


def _prompt_fields(prompt: object) -> Mapping[str, Any]:
    if isinstance(prompt, bytes):  # which would pass for token ids
        raise RequestError("A prompt must be text or token ids, not bytes. Decode it first.")
    if not isinstance(prompt, Mapping):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    for key, value in prompt.items():
        if key not in TokensPrompt.__annotations__ and value is not None:
            raise RequestError(f"The prompt field {key!r} is not supported. Leave it out.")
    return prompt
