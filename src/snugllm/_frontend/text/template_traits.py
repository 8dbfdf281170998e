"""Finds out what a chat template can write, by trying it on small conversations.

Most templates leave out what they do not expect, without a word. A name would not tell which: fine-tunes
and quantized copies carry edited and outdated ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugllm._frontend.text.chat_messages import Message

# Renders messages and tools. It gives no text where the template fails.
TryRender = Callable[[list[Message], list[Message] | None], str]

ROLES = ("system", "developer", "user", "assistant", "tool")
GEMMA_CALL = "<|tool_call>call:", "{}<tool_call|>"  # around the name of a call without arguments

_WORD = "Probe"  # the text that a trial looks for in the prompt
_SHORT_ID = "a" * 9


@dataclass(frozen=True)
class Traits:
    """By default, messages reach the template as they are."""

    part_roles: frozenset[str] = frozenset()  # whose content may be a list
    media_roles: frozenset[str] = frozenset(ROLES)  # whose content may hold images and audio
    developer: bool = False  # is a role of its own
    first_system: bool = True
    system_in_any_chat: bool = True  # Mistral writes it only where a user has the last word
    later_system: bool = True
    must_alternate: bool = False  # between the user and the assistant
    tools: bool = True
    nested_schemas: bool = True  # are written out whole, references and unions included
    calls: bool = True  # and their results
    parallel_calls: bool = True
    long_call_ids: bool = True
    text_with_calls: bool = True
    lone_results: bool = True  # which follow no call
    gemma_turns: bool = False  # calls, results and the answer share a turn, and text comes after the results


def find_traits(render: TryRender, source: str) -> Traits:
    def keeps(*messages: Message, tools: list[Message] | None = None) -> bool:
        return _WORD in render(list(messages), tools)

    ask, answer, result = _says("user"), _says("assistant"), _result()
    if not keeps(ask, answer, _says("user", _WORD)):
        return Traits()
    first_system = keeps(_says("system", _WORD), ask)
    return Traits(
        part_roles=frozenset(role for role in ROLES if _reads_parts(render, role)),
        media_roles=frozenset(role for role in ROLES if _writes_media(render, role)),
        developer="developer" in source
        and keeps(_says("developer", _WORD), ask)
        and render([_says("developer"), ask], None) != render([_says("system"), ask], None),
        first_system=first_system,
        system_in_any_chat=keeps(_says("system", _WORD), ask, answer),
        later_system=keeps(ask, answer, _says("system", _WORD), ask)
        and keeps(_says("system", _WORD), ask, answer, _says("system"), ask),
        must_alternate=not keeps(ask, _says("user", _WORD)),
        tools=keeps(ask, tools=[_tool({_WORD: {"type": "string"}})]),
        nested_schemas=keeps(ask, tools=[_tool({"a": {"anyOf": [{"enum": [_WORD]}]}})]),
        calls=keeps(ask, _calls(_WORD), result) and keeps(ask, _calls("f"), _result(_WORD)),
        parallel_calls=keeps(ask, _calls("f", _WORD), result, result),
        long_call_ids=keeps(ask, _calls(_WORD, call_id=_SHORT_ID * 3), _result(call_id=_SHORT_ID * 3)),
        text_with_calls=keeps(ask, _calls("f") | {"content": _WORD}, result),
        lone_results=keeps(ask, answer, {"role": "tool", "content": _WORD}),
        gemma_turns=_WORD.join(GEMMA_CALL) in render([ask, _calls(_WORD), result], None),
    )


def reply_endings(render: TryRender) -> list[str]:
    """What the template writes behind an answer, and behind a call that waits for its result."""
    ask = _says("user")
    replies = _says("assistant", _WORD), _calls(_WORD)
    answered, called = (render([ask, reply], None) for reply in replies)
    return [answered.partition(_WORD)[2], called.partition(_WORD + GEMMA_CALL[1])[2]]


def _reads_parts(render: TryRender, role: str) -> bool:
    prompt = render(_chat_with(role, [{"type": "text", "text": _WORD}]), None)
    return _WORD in prompt and f"{_WORD}'" not in prompt and f'{_WORD}"' not in prompt  # not the list's repr


def _writes_media(render: TryRender, role: str) -> bool:
    text = {"type": "text", "text": _WORD}
    with_image, without = (
        "".join(render(_chat_with(role, parts), None).split())
        for parts in ([text, {"type": "image"}], [text])
    )
    return _reads_parts(render, role) and len(with_image) > len(without)


def _chat_with(role: str, content: Any) -> list[Message]:
    ask, message = _says("user"), _says(role, content)
    if role == "tool":
        return [ask, _calls("f"), _result(content)]
    return {"user": [message], "assistant": [ask, message, ask]}.get(role, [message, ask])


def _says(role: str, content: Any = "a") -> Message:
    return {"role": role, "content": content}


def _result(content: Any = "a", call_id: str = _SHORT_ID) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def _calls(*names: str, call_id: str = _SHORT_ID) -> dict[str, Any]:
    calls = [{"id": call_id, "type": "function", "function": {"name": n, "arguments": {}}} for n in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _tool(properties: dict[str, Any]) -> Message:
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "f", "description": "a", "parameters": parameters}}
