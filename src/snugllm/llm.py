"""Offline generation: the engine in the caller's own process."""

import reprlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from os import PathLike
from typing import Any

from snugllm._errors import RequestError
from snugllm._frontend.batch import ProgressBar, run_batch
from snugllm._frontend.engine_metrics import Metric, engine_metrics
from snugllm._frontend.local_model import LocalModel
from snugllm._frontend.media import parts
from snugllm._frontend.output.request_output import OutputReader
from snugllm._frontend.text.chat_messages import Message
from snugllm.inputs import PromptType, TokensPrompt
from snugllm.lora.request import LoRARequest
from snugllm.outputs import RequestOutput
from snugllm.sampling_params import SamplingParams

__all__ = ["LLM"]


class LLM(LocalModel):
    """A model, its tokenizer and its cache. Deleting it frees their memory.

    `model` is a folder, a GGUF file or a name on the hub. The options are those of `snugllm serve --help`,
    spelled with underscores: `LLM(model, kv_cache_dtype="int8_per_token_head", max_model_len=32768)`.
    An option that is unknown, unsupported or out of range raises ValueError before any weight loads.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        super().__init__(model, options)
        self._name = str(model)
        self._one_batch_at_a_time = threading.Lock()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | ProgressBar = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or many, all in one batch. The outputs come in the prompts' order.

        `sampling_params` holds for all prompts, or is a list with one for each. Left out, it is the
        model's own default. `lora_request` is one or a list too, and None is the base model. If any prompt
        is invalid, ValueError is raised and none is run.
        """
        return self._answer(_as_batch(prompts), sampling_params, lora_request, use_tqdm, are_chats=False)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | ProgressBar = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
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
        return self._answer(prompts, sampling_params, lora_request, use_tqdm, are_chats=True)

    def reset_prefix_cache(self) -> bool:
        """Forget all cached prefixes. It waits for a running batch, and so always returns True."""
        with self._one_batch_at_a_time:
            self._engine.reset_prefix_cache()
        return True

    def get_metrics(self) -> list[Metric]:
        """The engine's counters and gauges, named as in a server's /metrics. It waits for a running batch."""
        with self._one_batch_at_a_time:
            return list(engine_metrics(self._engine.stats(), {"engine": "0", "model_name": self._name}))

    def _answer(
        self,
        batch: list[Any],
        sampling_params: object,
        lora_request: object,
        use_tqdm: bool | ProgressBar,
        are_chats: bool,
    ) -> list[RequestOutput]:
        all_params = self._params_for_each(sampling_params, len(batch))
        adapters = self._adapters.for_each(lora_request, len(batch))
        requests = []
        for position, (prompt, params, adapter) in enumerate(zip(batch, all_params, adapters, strict=True)):
            with _naming_prompt(position, len(batch)):
                requests.append(self._prepare(prompt, params, adapter, are_chats))
        choices = [choice for request in requests for choice in request.choices]
        ready = self._grammars.compile_new(choices)
        for position, request in enumerate(requests):
            with _naming_prompt(position, len(batch)):
                self._grammars.compile(request.choices, ready)
        with self._one_batch_at_a_time:
            run_batch(self._engine, choices, use_tqdm)
        return [OutputReader(request).read() for request in requests]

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


@contextmanager
def _naming_prompt(position: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise type(error)(f"Prompt {position}: {error}" if count > 1 else str(error)) from None


def _as_batch(prompts: Any) -> list[Any]:
    try:
        batch = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(prompts)
    except TypeError:
        raise RequestError(
            f"prompts must be a prompt or a list of prompts, not {reprlib.repr(prompts)}."
        ) from None
    return [batch] if batch and isinstance(batch[0], Integral) else batch
