"""Turns a conversation into the text of a prompt.

All of the conversation and its tools reaches the prompt, or the error names the field. A clean conversation
gets exactly the text that transformers gives it.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from snugllm._errors import RequestError
from snugllm._frontend.text.chat_messages import ChatMessage, MediaPart, Message, read_messages, refuse
from snugllm._frontend.text.control_tokens import ControlTokens, without_guards
from snugllm._frontend.text.declarations import read_tools, with_flat_schema
from snugllm._frontend.text.history import Chat, fit_to_template, lift_thought, unwrap_texts
from snugllm._frontend.text.jinja import compile_template
from snugllm._frontend.text.markup import THOUGHT_SYNTAXES
from snugllm._frontend.text.template_traits import ROLES, find_traits, reply_endings
from snugllm._frontend.text.tool_results import pair_results

# Put after the text to be continued, to find where the template's closing tokens begin.
_CUT = "\ue000snugllm-continues-here\ue000"
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class RenderedChat:
    guarded_text: str  # for the tokenizer: see control_tokens.py
    media: list[MediaPart]  # in the order of their placeholders

    @property
    def text(self) -> str:
        return without_guards(self.guarded_text)


class ChatTemplate:
    """`named_tokens` are bos_token and the like. The client's text cannot spell any of `control_tokens`."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], control_tokens: Collection[str]) -> None:
        self._source = source
        self._template = compile_template(source)
        self._variables = {"documents": None, **named_tokens}
        self._control_tokens = ControlTokens(control_tokens)
        self._traits = find_traits(self._try_render, source)
        self._thoughts = next((s for s in THOUGHT_SYNTAXES.values() if s.closer in source), None)

    def reply_endings(self) -> list[str]:
        return reply_endings(self._try_render)

    def render(
        self,
        messages: object,
        tools: object,
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> RenderedChat:
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                "continue_final_message leaves no room for a new turn. Set add_generation_prompt to false.",
                "add_generation_prompt",
            )
        try:
            chat, declared = self._read_chat(messages), self._read_tools(tools)
            chat = pair_results(chat, may_end_in_calls=not add_generation_prompt)
            if continue_final_message:
                _mark_end(chat[-1])
            chat = fit_to_template(chat, declared, self._traits)
            given = {**variables, "messages": list(map(self._as_fields, chat)), "tools": declared or None}
            guarded = self._control_tokens.guard(given)
        except RecursionError:
            raise RequestError("messages or tools are nested too deeply. Flatten them.", "messages") from None

        prompt = unwrap_texts(self._run(guarded | {"add_generation_prompt": add_generation_prompt}))
        prompt = self._control_tokens.settle(_cut_at_mark(prompt) if continue_final_message else prompt)
        # A client that cuts a text by its UTF-16 length leaves half an emoji in the history for good.
        prompt = _LONE_SURROGATE.sub("\ufffd", prompt)
        return RenderedChat(prompt, [part for message in chat for part in message.media])

    def _read_chat(self, messages: object) -> Chat:
        chat = read_messages(messages)
        for index, message in enumerate(chat):
            role = message.role
            if role not in ROLES and not (
                role.isidentifier() and re.search(f"['\"]{role}['\"]", self._source)
            ):
                refuse(f"messages[{index}].role", f"one of {', '.join(ROLES)}", role)
            if role == "assistant" and self._thoughts:
                lift_thought(message, self._thoughts)
        return chat

    def _read_tools(self, tools: object) -> list[Message]:
        declared = read_tools(tools)
        needs_flat = self._traits.tools and not self._traits.nested_schemas
        return [with_flat_schema(tool) for tool in declared] if needs_flat else declared

    def _as_fields(self, message: ChatMessage) -> Message:
        fields = {"role": message.role, "content": self._content(message), **message.extras}
        if message.thought:  # Qwen's templates know only the second name
            fields["reasoning"] = fields["reasoning_content"] = message.thought
        if message.call_id:
            fields["tool_call_id"] = message.call_id
        if message.calls:
            fields["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in message.calls
            ]
        return fields

    def _content(self, message: ChatMessage) -> str | list[dict[str, str]]:
        """A template that reads parts joins them in its own way, and writes a placeholder for each image."""
        if isinstance(message.content, str):
            return message.content
        role, traits = message.role, self._traits
        if not (role in traits.media_roles if message.media else role in traits.part_roles - {"tool"}):
            return message.text
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
            for part in message.content
        ]

    def _run(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables})
        except Exception as error:  # a template is a program, and odd messages can make it raise anything
            cause = " ".join(without_guards(str(error)).split())
            raise RequestError(f"The chat template refuses these messages: {cause}", "messages") from error

    def _try_render(self, messages: list[Message], tools: list[Message] | None) -> str:
        try:
            return self._run({"messages": messages, "tools": tools, "add_generation_prompt": False})
        except RequestError:
            return ""


def _mark_end(message: ChatMessage) -> None:
    parts = message.parts or [""]
    if message.calls or not isinstance(parts[-1], str):
        raise RequestError("continue_final_message needs a final message that ends in text.", "messages")
    marked = f"{parts[-1]}{_CUT} "
    message.content = marked if isinstance(message.content, str) else [*parts[:-1], marked]


def _cut_at_mark(prompt: str) -> str:
    kept, found, closing = prompt.rpartition(_CUT)
    if not found:
        raise RequestError(
            "The chat template drops the final message, so it cannot be continued.", "messages"
        )
    # A template that trimmed the space after the cut would have trimmed the message's own, too.
    return kept if closing.startswith(" ") else kept.rstrip()
