"""Reads a stranger's JSON without holding up the streams.

The parser and the garbage collector keep the interpreter to themselves for as long as they run, even in a
thread. So a text is measured before any object is made of it.
"""

import json
from typing import Any

import numpy as np

from snugllm._errors import RequestError, TooLargeError
from snugllm._server.limits import MAX_JSON_DEPTH, MAX_JSON_PARTS, MAX_JSON_VALUES

QUICK_BYTES = 2**16  # a longer text belongs in a thread

_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
# Calls into Python are slower, but they let the streams have their turns during a long list.
_YIELDING: dict[str, Any] = {
    "parse_int": lambda digits: int(digits),
    "parse_float": lambda digits: float(digits),
    "object_hook": lambda fields: fields,
}


def parse(body: bytes) -> Any:
    try:
        encoding = json.detect_encoding(body)
        text = body.decode(encoding, "surrogatepass")
        check_size(body if encoding == "utf-8" else text.encode(errors="replace"), "A request's body")
        return json.loads(text) if len(body) < QUICK_BYTES else json.loads(text, **_YIELDING)
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {str(error)[:200].rstrip('.')}.") from None


def check_size(text: bytes, what: str) -> None:
    """The text need not be valid. The measures hold for as much of it as a parser would read."""
    if len(text) < QUICK_BYTES and text.count(b"[") + text.count(b"{") <= MAX_JSON_DEPTH:
        return
    pieces = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_JSON_PARTS + 1)
    outside_strings = b"".join(pieces[::2])
    steps = np.frombuffer(outside_strings.translate(_DEPTH_STEPS, _NOT_BRACKETS), np.int8)
    if len(pieces) // 2 + len(steps) // 2 > MAX_JSON_PARTS:
        raise TooLargeError(
            f"{what} may hold {MAX_JSON_PARTS} keys, strings, lists and objects at most. Send less."
        )
    if outside_strings.count(b",") > MAX_JSON_VALUES:
        raise TooLargeError(f"{what} may hold {MAX_JSON_VALUES} values at most. Send less.")
    if steps.cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise RequestError(f"{what} may be nested {MAX_JSON_DEPTH} levels deep at most. Flatten it.")
