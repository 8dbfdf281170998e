"""Offline generation: the engine in the caller's own process."""

import itertools
import reprlib
import threading
import weakref
from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple

from snugllm._config.options import EngineOptions, PromptOptions
from snugllm._config.vllm_options import read_options
from snugllm._engine.engine import Engine
from snugllm._errors import RequestError
from snugllm._frontend.batch import ProgressBar, run_batch
from snugllm._frontend.grammar.local import LocalGrammars, grammar_of
from snugllm._frontend.input_processor import InputProcessor, TextFiles
from snugllm._frontend.media import parts
from snugllm._frontend.output.reply_parser import ReplyFormat
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._frontend.text.chat_messages import Message
from snugllm._frontend.text.markup import Thinking
from snugllm._frontend.text.template_file import read_template
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._logging import set_up_logging
from snugllm._step import Media
from snugllm.inputs import PromptType, TokensPrompt
from snugllm.outputs import CompletionOutput, RequestOutput
from snugllm.sampling_params import SamplingParams

__all__ = ["LLM"]


class _Request(NamedTuple):
    request_id: str
    text: str | None
    choices: list[SequenceOutput]


class LLM:
    """A model, its tokenizer and its cache. Deleting it frees their memory.

    `model` is a folder or a name on the Hugging Face hub. The options are those of `snugllm serve --help`,
    spelled with underscores: `LLM(model, kv_cache_dtype="int8_per_token_head", max_model_len=32768)`.
    An option that is unknown, unsupported or out of range raises ValueError before any weight loads.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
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
        self._request_numbers = itertools.count()
        self._one_batch_at_a_time = threading.Lock()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | ProgressBar = True,
    ) -> list[RequestOutput]:
        """Continue one prompt or many, all in one batch. The outputs come in the prompts' order.

        `sampling_params` holds for all prompts, or is a list with one for each. Left out, it is the
        model's own default. If any prompt is invalid, ValueError is raised and none is run.
        """
        return self._answer(_as_batch(prompts), sampling_params, use_tqdm, are_chats=False)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | ProgressBar = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation of OpenAI-style messages, or a list of conversations.

        `chat_template` is Jinja source to use in place of the model's. `chat_template_kwargs` are further
        variables for the template, such as `{"enable_thinking": True}`.
        """
        tokenizer = self.get_tokenizer()
        is_batch = isinstance(messages, list | tuple) and all(isinstance(m, list | tuple) for m in messages)
        conversations: Sequence[Any] = messages if is_batch else [messages]
        prompts = []
        for conversation in conversations:
            rendered = tokenizer.render_chat(
                conversation,
                tools=tools,
                chat_template=chat_template or self._chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
            )
            prompts.append(
                TokensPrompt(
                    prompt=rendered.text,
                    prompt_token_ids=tokenizer.encode_chat(rendered.guarded_text),
                    multi_modal_data=parts.as_data(parts.in_parts(rendered.media)),
                    mm_processor_kwargs=mm_processor_kwargs,
                )
            )
        return self._answer(prompts, sampling_params, use_tqdm, are_chats=True)

    def get_tokenizer(self) -> Tokenizer:
        """The tokenizer, with the `encode`, `decode` and `apply_chat_template` of a transformers one."""
        return self._processor.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends."""
        return SamplingParams(**self._processor.default_params)

    def reset_prefix_cache(self) -> bool:
        """Forget all cached prefixes. It waits for a running batch, and so always returns True."""
        with self._one_batch_at_a_time:
            self._engine.reset_prefix_cache()
        return True

    def _answer(
        self, batch: list[Any], sampling_params: object, use_tqdm: bool | ProgressBar, are_chats: bool
    ) -> list[RequestOutput]:
        all_params = self._params_for_each(sampling_params, len(batch))
        requests = []
        for position, (prompt, params) in enumerate(zip(batch, all_params, strict=True)):
            try:
                requests.append(self._prepare(prompt, params, are_chats))
            except RequestError as error:
                raise type(error)(f"Prompt {position}: {error}" if len(batch) > 1 else str(error)) from None
        with self._one_batch_at_a_time:
            run_batch(self._engine, [choice for request in requests for choice in request.choices], use_tqdm)
        return [_request_output(request) for request in requests]

    def _params_for_each(self, given: object, count: int) -> list[SamplingParams]:
        # Cloning checks fields that were assigned after construction.
        if given is None:
            return [self.get_default_sampling_params()] * count
        if isinstance(given, SamplingParams):
            return [given.clone()] * count
        if not isinstance(given, Sequence) or not all(isinstance(params, SamplingParams) for params in given):
            raise RequestError(
                f"sampling_params must be a SamplingParams or a list of them, not {reprlib.repr(given)}."
            )
        if len(given) != count:
            raise RequestError(
                f"Got {len(given)} SamplingParams for {count} prompts. Give one, or one for each."
            )
        return [params.clone() for params in given]

    def _prepare(self, prompt: object, params: SamplingParams, is_chat: bool) -> _Request:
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
            request_id, token_ids, params, salt, grammar_of(params), form, media
        )
        self._grammars.compile(choices)
        return _Request(request_id, text, choices)

    def _chat_format(self, prompt: Sequence[int], params: SamplingParams) -> ReplyFormat:
        """The text keeps its thought and its calls, but no stop string fires within them."""
        markup = self._processor.markup
        in_thought = markup.thinking(prompt) is Thinking.BEGUN
        verbatim = params.structured_outputs is not None
        return ReplyFormat(markup.thoughts, markup.calls, in_thought=in_thought, verbatim=verbatim)


def _as_batch(prompts: Any) -> list[Any]:
    try:
        batch = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(prompts)
    except TypeError:
        raise RequestError(
            f"prompts must be a prompt or a list of prompts, not {reprlib.repr(prompts)}."
        ) from None
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def _prompt_fields(prompt: object) -> Mapping[str, Any]:
    if isinstance(prompt, bytes):  # which would pass for token ids
        raise RequestError("A prompt must be text or token ids, not bytes. Decode it first.")
    if not isinstance(prompt, Mapping):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    for key, value in prompt.items():
        if key not in TokensPrompt.__annotations__ and value is not None:
            raise RequestError(f"The prompt field {key!r} is not supported. Leave it out.")
    return prompt


def _request_output(request: _Request) -> RequestOutput:
    first = request.choices[0]
    return RequestOutput(
        request_id=request.request_id,
        prompt=request.text,
        prompt_token_ids=first.request.prompt_token_ids,
        prompt_logprobs=first.prompt_logprobs,
        outputs=[_completion_output(index, choice) for index, choice in enumerate(request.choices)],
        finished=True,
        num_cached_tokens=first.cached_tokens,
    )


def _completion_output(index: int, choice: SequenceOutput) -> CompletionOutput:
    total = None
    if choice.logprobs is not None:
        total = sum(row[token].logprob for token, row in zip(choice.token_ids, choice.logprobs, strict=True))
    return CompletionOutput(
        index, choice.text, choice.token_ids, total, choice.logprobs, choice.finish_reason, choice.stop_reason
    )
