"""Puts each tool result behind its call, which is the only place where templates look for it."""

from collections import defaultdict, deque
from dataclasses import replace

from snugllm._frontend.text.chat_messages import Call, ChatMessage

NO_RESULT = "This call has no result."

_Place = tuple[int, int]  # of a call: its message's index, and its own index there


def pair_results(messages: list[ChatMessage], may_end_in_calls: bool) -> list[ChatMessage]:
    """Every call is followed by a result, in the order of the calls, and the two share an id.

    A result whose call is gone stays where it is, without an id.
    """
    answered = _match_by_id(messages)
    _match_by_position(messages, answered)
    results = defaultdict(list)
    for index in sorted(answered):
        results[answered[index]].append(messages[index])

    paired = []
    for index, message in enumerate(messages):
        if index in answered:
            continue
        paired.append(replace(message, call_id=None) if message.role == "tool" else message)
        if not _awaits_results(message):
            continue
        _make_ids_distinct(message.calls, index)
        stays_open = may_end_in_calls and index == len(messages) - 1
        missing = [] if stays_open else [ChatMessage("tool", NO_RESULT)]
        for number, call in enumerate(message.calls):
            paired += [replace(result, call_id=call.id) for result in results[index, number] or missing]
    return paired


def _awaits_results(message: ChatMessage) -> bool:
    """Gemma's own form of a message holds the results itself."""
    return bool(message.calls) and not message.extras.get("tool_responses")


def _match_by_id(messages: list[ChatMessage]) -> dict[int, _Place]:
    """Maps a result's index to its call. Some clients use an id again, even within a message."""
    answered = {}
    latest: dict[str | None, deque[_Place]] = {}
    for index, message in enumerate(messages):
        if _awaits_results(message):
            own: dict[str | None, deque[_Place]] = defaultdict(deque)
            for number, call in enumerate(message.calls):
                own[call.id].append((index, number))
            latest |= own
        elif message.role == "tool" and message.call_id and (places := latest.get(message.call_id)):
            answered[index] = places.popleft() if len(places) > 1 else places[0]
    return answered


def _match_by_position(messages: list[ChatMessage], answered: dict[int, _Place]) -> None:
    """A result with no known id takes the first open call before it: of its own name, if it has one."""
    taken = set(answered.values())
    waiting: dict[str | None, deque[_Place]] = {}
    for index, message in enumerate(messages):
        if _awaits_results(message):
            waiting = defaultdict(deque)
            for number, call in enumerate(message.calls):
                waiting[None].append((index, number))
                waiting[call.name].append((index, number))
        elif message.role == "tool" and index not in answered:
            name = message.extras.get("name")
            places = waiting.get(str(name) if name else None)
            while places and places[0] in taken:
                places.popleft()
            if places:
                answered[index] = places[0]
                taken.add(places[0])


def _make_ids_distinct(calls: list[Call], message_index: int) -> None:
    seen = set()
    for number, call in enumerate(calls):
        if call.id is None or call.id in seen:
            call.id = f"call_{message_index}_{number}"
        seen.add(call.id)
