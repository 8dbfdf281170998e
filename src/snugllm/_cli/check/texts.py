"""Reads a file of plain text or of chats, and cuts it into the sequences to measure."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugllm._errors import ConfigError, RequestError
from snugllm._frontend.text.tokenizer import Tokenizer

SAMPLE = Path(__file__).with_name("sample.txt")

_SHORTEST = 2  # tokens: one is read, and one is predicted
_CHARACTERS_PER_TOKEN = 32  # at most, so that little of a large file is tokenized in vain
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = '{"messages": [...]}, a list of messages or {"text": "..."}'


@dataclass(frozen=True)
class Document:
    """A plain text or a chat."""

    source: str  # where it stands, for errors
    content: str | list[Any]
    tools: Any = None


def read_documents(path: Path) -> list[Document]:
    text = _read_text(path)
    # splitlines() would also cut at characters that JSON allows inside a string.
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ConfigError(f"{path} holds no text. Name another file.")
    if _is_record(whole := _parsed(text)):
        return [_document(str(path), whole)]
    if isinstance(whole, list) and whole and all(map(_is_record, whole)):
        return [_document(f"{path}, item {n}", item) for n, item in enumerate(whole, 1)]
    if path.suffix.lower() in (".jsonl", ".ndjson") or _is_record(_parsed(lines[0][1])):
        return [_document(source, _parsed(line)) for source, line in lines]
    return [Document(str(path), text)]


def sequences_of(documents: list[Document], tokenizer: Tokenizer, window: int, total: int) -> list[list[int]]:
    """Up to `total` tokens from the file's start. A text is cut into windows; a chat ends with its first."""
    sequences = []
    for document in documents:
        for sequence in _windows(document, tokenizer, window, total):
            if len(kept := sequence[:total]) >= _SHORTEST:
                sequences.append(kept)
                total -= len(kept)
        if total < _SHORTEST:
            break
    if not sequences:
        raise ConfigError(f"{documents[0].source} is too short to measure. Name a longer text.")
    return sequences


def _windows(document: Document, tokenizer: Tokenizer, window: int, total: int) -> Iterator[list[int]]:
    try:
        if isinstance(document.content, str):
            start = tokenizer.encode("")  # every window gets the model's start token, if it has one
            ids = tokenizer.encode(document.content[: total * _CHARACTERS_PER_TOKEN], False)
            step = window - len(start)
            yield from (start + ids[first : first + step] for first in range(0, len(ids), step))
        else:
            chat = tokenizer.render_chat(document.content, tools=document.tools, add_generation_prompt=False)
            yield tokenizer.encode_chat(chat.guarded_text)[:window]
    except RequestError as error:
        raise ConfigError(f"{document.source}: {error}") from None


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # by its byte order mark, or where its zeros lie
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16. Save it as one of those.") from None
    # Files that were joined end to end have a byte order mark at each seam.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_record(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0])
    return isinstance(value, dict) and any(key in value for key in ("messages", "conversations", "text"))


def _document(source: str, record: object) -> Document:
    if record is None:
        raise ConfigError(f"{source} is not a JSON record. Each line must be {_FORMS}.")
    fields: dict[str, Any] = record if isinstance(record, dict) else {"messages": record}
    messages = fields.get("messages") or fields.get("conversations")
    if isinstance(messages, list):
        return Document(source, [_openai_message(message) for message in messages], fields.get("tools"))
    if isinstance(fields.get("text"), str):
        return Document(source, fields["text"])
    raise ConfigError(f"{source} is not {_FORMS}. Convert it to one of those.")


def _openai_message(message: object) -> object:
    if isinstance(message, dict) and isinstance(speaker := message.get("from"), str):
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    return message
