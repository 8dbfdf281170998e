"""Rewrites a conversation into one of which its template leaves nothing out.

Each step changes only what the template would lose, refuse or misplace, so a clean conversation passes
through them all untouched.
"""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import groupby

from snugllm._frontend.text.chat_messages import Call, ChatMessage, Message, Part
from snugllm._frontend.text.markup import ThoughtSyntax
from snugllm._frontend.text.template_traits import GEMMA_CALL, Traits

Chat = list[ChatMessage]

_SYSTEM_ROLES = ("system", "developer")
_MOST_GEMMA_CALLS = 64  # in one message, since its templates compare each result with each call
_TEXT_AS_CALL = secrets.token_hex(8)
_TOOLS_AS_TEXT = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": NAME, "arguments": JSON_OBJECT}}
</tool_call>"""


def fit_to_template(chat: Chat, tools: Sequence[Message], traits: Traits) -> Chat:
    """Each call in `chat` is followed by its results."""
    if not traits.developer:
        chat = [replace(m, role="system") if m.role == "developer" else m for m in chat]
    if traits.gemma_turns or traits.must_alternate:
        chat = _join_repeats(chat, "assistant", "" if traits.gemma_turns else "\n\n")
    chat = list(_move_media(chat, traits))
    chat = _fit_calls(chat, traits)
    if tools and not traits.tools:
        chat = _with_tools_as_text(chat, tools)
    chat = _fit_system_messages(chat, traits)
    if traits.gemma_turns or traits.must_alternate:
        chat = list(_answer_results(chat))
    return _alternate(chat) if traits.must_alternate else chat


def lift_thought(message: ChatMessage, syntax: ThoughtSyntax) -> None:
    """Takes a thought out of an answer that a client has replayed with its markers, as the template would."""

    def lift(text: str) -> str:
        if syntax.closer not in text:
            return text
        *heads, last = text.split(syntax.closer, -1 if syntax.recurs else 1)
        for head in heads:
            before, opener, thought = head.partition(syntax.opener)
            if opener and (syntax.recurs or not before.strip()):
                thoughts.append(thought.removeprefix(syntax.label).strip())
                kept.append(before)
            elif not opener and not kept and head.endswith("\n"):  # the prompt had opened it
                thoughts.append(head.removeprefix(syntax.label).strip())
                kept.append("")
            else:
                kept.append(head + syntax.closer)
        rest = "".join(kept) + last
        kept.clear()
        return rest.lstrip("\n")

    thoughts: list[str] = []
    kept: list[str] = []
    if isinstance(message.content, str):
        message.content = lift(message.content)
    else:
        message.content = [lift(part) if isinstance(part, str) else part for part in message.content]
    message.thought = message.thought or "\n".join(filter(None, thoughts))


def unwrap_texts(prompt: str) -> str:
    """The second half of `_text_as_call`."""
    before, after = GEMMA_CALL
    return prompt.replace(before + _TEXT_AS_CALL, "").replace(_TEXT_AS_CALL + after, "")


def _join_repeats(chat: Chat, role: str, gap: str) -> Chat:
    joined = []
    for joins, run in groupby(chat, lambda m: m.role == role and "tool_responses" not in m.extras):
        messages = list(run)
        joined += [_join(messages, gap)] if joins and len(messages) > 1 else messages
    return joined


def _join(messages: Chat, gap: str) -> ChatMessage:
    parts: list[Part] = []
    for message in messages:
        parts += [gap] * bool(gap and parts and message.parts) + message.parts
    thought = "\n".join(message.thought for message in messages if message.thought)
    return replace(messages[-1], content=parts or "", thought=thought)


def _move_media(chat: Chat, traits: Traits) -> Iterator[ChatMessage]:
    """Images and audio that the template has no place for go to the next user's message, or to a new one."""
    moved: list[Part] = []
    for message in chat:
        if moved and message.role == "user":
            message, moved = replace(message, content=moved + message.parts), []
        elif moved and message.role not in ("tool", *_SYSTEM_ROLES):
            yield ChatMessage("user", moved)
            moved = []
        has_place = message.role == "user" or (message.role in traits.media_roles and not message.calls)
        if not has_place and message.media:
            moved += message.media
            message = replace(message, content=message.text)
        yield message
    if moved:
        yield ChatMessage("user", moved)


def _fit_calls(chat: Chat, traits: Traits) -> Chat:
    no_place_for_text = traits.must_alternate and not traits.text_with_calls
    if not traits.calls or (no_place_for_text and any(m.calls and m.text.strip() for m in chat)):
        return _calls_as_text(chat)
    if not traits.lone_results:
        chat = [_result_as_text(m) if m.role == "tool" and m.call_id is None else m for m in chat]
    if not traits.parallel_calls or traits.gemma_turns:
        chat = list(_split_calls(chat, _MOST_GEMMA_CALLS if traits.parallel_calls else 1))
    if traits.gemma_turns:
        chat = [_text_as_call(m) if m.calls and "tool_responses" not in m.extras else m for m in chat]
    elif not traits.text_with_calls:
        chat = [piece for message in chat for piece in _text_before_calls(message)]
    return chat if traits.long_call_ids else [_with_short_ids(message) for message in chat]


def _text_as_call(message: ChatMessage) -> ChatMessage:
    """Gemma 4 writes its text ahead of its calls, but its templates put it behind the results and then end
    the turn. So the text goes in as the name of a first call, whose markers are taken off afterwards.
    """
    if not (text := message.text.strip()):
        return message
    carrier = Call(_TEXT_AS_CALL, _TEXT_AS_CALL + text + _TEXT_AS_CALL, {})
    return replace(message, content="", calls=[carrier, *message.calls])


def _text_before_calls(message: ChatMessage) -> Chat:
    if not (message.calls and message.text.strip()):
        return [message]
    return [replace(message, calls=[]), ChatMessage("assistant", calls=message.calls)]


def _split_calls(chat: Chat, most: int) -> Iterator[ChatMessage]:
    """Further calls get messages of their own, each just ahead of its first result."""
    later: dict[str | None, list[Call]] = {}
    for message in chat:
        if message.role == "tool" and message.call_id in later:
            yield ChatMessage("assistant", calls=later.pop(message.call_id))
        elif len(calls := message.calls) > most and "tool_responses" not in message.extras:
            later = {calls[start].id: calls[start : start + most] for start in range(most, len(calls), most)}
            message = replace(message, calls=calls[:most])
        yield message
    yield from (ChatMessage("assistant", calls=calls) for calls in later.values())


def _with_short_ids(message: ChatMessage) -> ChatMessage:
    """Mistral's templates take only ids of nine characters."""

    def short(given: str | None) -> str | None:
        return given if given is None or len(given) == 9 else sha256(ascii(given).encode()).hexdigest()[:9]

    calls = [replace(call, id=short(call.id)) for call in message.calls]
    return replace(message, calls=calls, call_id=short(message.call_id))


def _calls_as_text(chat: Chat) -> Chat:
    """In the Hermes notation, which is also what a forced call is written in."""
    written = []
    for are_results, run in groupby(chat, lambda message: message.role == "tool"):
        if are_results:
            written.append(_join([_result_as_text(message) for message in run], "\n"))
            continue
        for message in run:
            calls = [_to_json({"name": call.name, "arguments": call.arguments}) for call in message.calls]
            texts = [message.text.strip(), *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            written.append(
                replace(message, content="\n".join(texts).lstrip(), calls=[]) if calls else message
            )
    return written


def _result_as_text(result: ChatMessage) -> ChatMessage:
    label = f"{name}: " if (name := result.extras.get("name")) else ""
    text = f"<tool_response>\n{label}{result.text}\n</tool_response>"
    return ChatMessage("user", [text, *result.media] if result.media else text)


def _with_tools_as_text(chat: Chat, tools: Sequence[Message]) -> Chat:
    listing = ChatMessage("system", _TOOLS_AS_TEXT.format("\n".join(map(_to_json, tools))))
    return [_join([chat[0], listing], "\n\n"), *chat[1:]] if chat[0].role == "system" else [listing, *chat]


def _fit_system_messages(chat: Chat, traits: Traits) -> Chat:
    """One that the template would lose is put in the user's mouth."""
    if not traits.later_system:
        chat = _join_repeats(chat, "system", "\n\n")
        chat = chat[:1] + [replace(m, role="user") if m.role == "system" else m for m in chat[1:]]
    keeps_first = traits.first_system if chat[-1].role == "user" else traits.system_in_any_chat
    return chat if keeps_first or chat[0].role != "system" else [replace(chat[0], role="user"), *chat[1:]]


def _answer_results(chat: Chat) -> Iterator[ChatMessage]:
    """An empty answer ends the model's turn, where someone else speaks straight after a result."""
    for before, message in zip([chat[0], *chat], chat, strict=False):
        if before.role == "tool" and message.role not in ("tool", "assistant"):
            yield ChatMessage("assistant")
        yield message


def _alternate(chat: Chat) -> Chat:
    chat = _join_repeats(chat, "user", "\n\n")
    first = int(chat[0].role in _SYSTEM_ROLES)
    if chat[first:] and chat[first].role == "assistant":
        chat.insert(first, ChatMessage("user"))
    return chat


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
