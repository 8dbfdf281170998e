"""Turns the text of a request into token ids."""

from collections.abc import Mapping
from typing import Any, Protocol

from snugllm._errors import ContextLengthError, RequestError
from snugllm._frontend.chat_request import Conversation
from snugllm._frontend.input_processor import InputProcessor
from snugllm._frontend.media.media_reader import Prompt
from snugllm._frontend.media.parts import in_parts

MAX_TEXT_BYTES = 2**23  # of one prompt: 32 for each token of the longest context
_QUICK_TEXT_BYTES = 2**19
_SLICE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 64  # far more than cutting a text in two can add


class ChatOptions(Protocol):
    """Those of the server's options that shape a prompt."""

    @property
    def chat_template(self) -> str | None: ...
    @property
    def default_chat_template_kwargs(self) -> Mapping[str, Any]: ...
    @property
    def enable_auto_tool_choice(self) -> bool: ...
    @property
    def exclude_tools_when_tool_choice_none(self) -> bool: ...


class Prompts:
    """Its methods may take a while, so they belong in a thread."""

    def __init__(self, processor: InputProcessor, options: ChatOptions) -> None:
        self.processor = processor
        self.options = options

    def encode(self, text: str, add_special_tokens: bool, most: int | None = None) -> list[int]:
        self._refuse_if_huge(text, most)
        return self.processor.tokenizer.encode(text, add_special_tokens)

    def read_chat(self, chat: Conversation, most: int | None = None, salt: str | None = None) -> Prompt:
        variables = dict(self.options.default_chat_template_kwargs)
        if effort := chat.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= {name: value for name, value in chat.template_variables.items() if value is not None}
        rendered = self.processor.tokenizer.render_chat(
            chat.messages,
            tools=[tool.for_template() for tool in chat.tools],
            chat_template=self.options.chat_template,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            variables=variables,
        )
        self._refuse_if_huge(rendered.guarded_text, most)
        token_ids = self.processor.tokenizer.encode_chat(rendered.guarded_text)
        if (attachments := in_parts(rendered.media)) or chat.mm_processor_kwargs:
            return self.processor.attach(token_ids, attachments, chat.mm_processor_kwargs, salt)
        return Prompt(token_ids)

    def _refuse_if_huge(self, text: str, most: int | None) -> None:
        """Tokenising megabytes takes many seconds and gigabytes, so count in slices and stop early."""
        limit = most or self.processor.max_model_len
        size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        if size <= max(limit, _QUICK_TEXT_BYTES):  # a token has at least one byte
            return
        count = 0
        for start in range(0, min(len(text), MAX_TEXT_BYTES), _SLICE_CHARACTERS):
            part = text[start : start + _SLICE_CHARACTERS]
            count += len(self.processor.tokenizer.encode(part, add_special_tokens=False)) - _TOKENS_PER_CUT
            if count > limit and most:
                raise RequestError(
                    f"The prompt has over {most} tokens, the most that can be tokenised. Shorten it."
                )
            if count > limit:
                raise ContextLengthError.beyond(limit)
        if size > MAX_TEXT_BYTES:
            raise ContextLengthError(f"A prompt's text may have {MAX_TEXT_BYTES} bytes at most. Shorten it.")
