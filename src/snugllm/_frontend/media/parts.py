"""Finds the media of a request, in chat messages or in `multi_modal_data`. Nothing is read yet."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from snugllm._errors import RequestError
from snugllm._frontend.text.chat_messages import MEDIA_PARTS, MediaPart
from snugllm._step import MediaKind

Messages = Sequence[Mapping[str, Any]]


class Base64(NamedTuple):
    text: str


class Attachment(NamedTuple):
    kind: MediaKind
    source: object  # a URL, Base64, a file's bytes, or pixels or samples


def in_parts(parts: Sequence[MediaPart]) -> list[Attachment]:
    return [Attachment(part.kind, _source(part.given)) for part in parts]


def any_in_messages(messages: Messages) -> bool:
    return any(_media_parts(messages))


def as_data(attachments: Sequence[Attachment]) -> dict[str, list[object]]:
    """The same in the form of `multi_modal_data`."""
    data: dict[str, list[object]] = {}
    for kind, source in attachments:
        data.setdefault(kind, []).append(source)
    return data


def in_data(data: object) -> list[Attachment]:
    data = {} if data is None else data
    if not isinstance(data, Mapping) or not data.keys() <= {"image", "audio"}:
        raise RequestError(
            f"multi_modal_data must be a dict with the keys 'image' or 'audio', not {reprlib.repr(data)}."
        )
    return [
        Attachment(kind, source)
        for kind, given in data.items()
        for source in (given if isinstance(given, list) else [given])
        if source is not None
    ]


def _media_parts(messages: Messages) -> Iterator[Mapping[str, Any]]:
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list | tuple) else ():
            if (
                isinstance(part, Mapping)
                and isinstance(part.get("type"), str)
                and part["type"] in MEDIA_PARTS
            ):
                yield part


def _source(part: Mapping[str, Any]) -> object:
    name = part["type"].replace("input_image", "image_url")
    value = part.get(name)
    if name == "input_audio":
        if not isinstance(value, Mapping) or not isinstance(value.get("data"), str):
            raise RequestError('An input_audio part needs {"data": BASE64, "format": "wav"} under that name.')
        return Base64(value["data"])
    if name.endswith("_url"):
        value = value.get("url") if isinstance(value, Mapping) else value
        if not isinstance(value, str):
            raise RequestError(f'An {name} part needs {{"url": URL}} under that name.')
    elif value is None:
        raise RequestError(f"An {name} part needs its content under that name.")
    return value
