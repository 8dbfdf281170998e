"""Turns the text of a request into token ids."""

from collections.abc import Iterator

from snugllm._errors import RequestError
from snugllm._frontend.input_processor import InputProcessor
from snugllm._frontend.media.media_reader import Prompt
from snugllm._frontend.media.parts import in_messages
from snugllm._server.bounded_json import check_size
from snugllm._server.options import ServerOptions
from snugllm._server.schemas import Conversation

_SLICE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 64  # far more than cutting a text in two can add


class Prompts:
    """Its methods may take a while, so they belong in a thread."""

    def __init__(self, processor: InputProcessor, options: ServerOptions) -> None:
        self.processor = processor
        self.options = options

    def encode(self, text: str, add_special_tokens: bool, most: int | None = None) -> list[int]:
        self._refuse_if_huge(text, most)
        return self.processor.tokenizer.encode(text, add_special_tokens)

    def encode_chat(self, chat: Conversation, most: int | None = None) -> list[int]:
        return self.read_chat(chat, most=most).token_ids

    def read_chat(
        self, chat: Conversation, with_tools: bool = True, most: int | None = None, salt: str | None = None
    ) -> Prompt:
        arguments = ",".join(_call_arguments(chat)).encode(errors="replace")
        check_size(arguments, "The JSON in the arguments of tool calls")
        variables = dict(self.options.default_chat_template_kwargs)
        if effort := chat.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= {name: value for name, value in chat.chat_template_kwargs.items() if value is not None}
        text = self.processor.tokenizer.render_chat(
            chat.messages,
            tools=[tool.for_template() for tool in chat.tools] if with_tools else None,
            chat_template=self.options.chat_template,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            variables=variables,
        )
        self._refuse_if_huge(text, most)
        token_ids = self.processor.tokenizer.encode_chat(text)
        if (attachments := in_messages(chat.messages)) or chat.mm_processor_kwargs:
            return self.processor.attach(token_ids, attachments, chat.mm_processor_kwargs, salt)
        return Prompt(token_ids)

    def _refuse_if_huge(self, text: str, most: int | None) -> None:
        """Tokenising megabytes takes many seconds and gigabytes, so count in slices and stop early."""
        limit = most or self.processor.max_model_len
        if len(text) <= max(4 * limit, _SLICE_CHARACTERS):
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            part = text[start : start + _SLICE_CHARACTERS]
            count += len(self.processor.tokenizer.encode(part, add_special_tokens=False)) - _TOKENS_PER_CUT
            if count > limit:
                what = (
                    "the most that can be tokenised" if most else "the maximum context length (max_model_len)"
                )
                raise RequestError(f"The prompt has more than {limit} tokens, which is {what}. Shorten it.")


def _call_arguments(chat: Conversation) -> Iterator[str]:
    """JSON within strings, which the limits on the body did not see."""
    for message in chat.messages:
        for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
            match call:
                case {"function": {"arguments": str(text)}}:
                    yield text
