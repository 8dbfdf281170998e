"""Chat with a running server, in the terminal."""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from snugllm._errors import ConfigError

_DEFAULT_URL = "http://127.0.0.1:8000/v1"
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
# A model's text must not steer the terminal.
_NO_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


class _Refused(ConfigError):
    """The server is there, but would not answer this request."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"the server's OpenAI API (default: {_DEFAULT_URL})")
    parser.add_argument("--model-name", metavar="NAME", help="(default: the first that the server lists)")
    parser.add_argument("--api-key", metavar="KEY", help="(default: $VLLM_API_KEY)")
    parser.add_argument("--system-prompt", metavar="TEXT", help="begin the conversation with this")
    parser.add_argument(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="ask for a thought first (default: the server's)",
    )
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="send this one message, and exit")


def run(flags: dict[str, Any]) -> int:
    server = _Server(flags.get("url", _DEFAULT_URL), flags.get("api_key") or os.environ.get("VLLM_API_KEY"))
    messages = [{"role": "system", "content": flags["system_prompt"]}] if "system_prompt" in flags else []
    body: dict[str, Any] = {"model": flags.get("model_name") or server.first_model(), "stream": True}
    if "think" in flags:
        body["chat_template_kwargs"] = {"enable_thinking": flags["think"]}

    def say(text: str) -> None:
        question = {"role": "user", "content": text}
        answer = _show(server.deltas(body | {"messages": [*messages, question]}))
        messages.extend([question, {"role": "assistant", "content": answer}])

    if "quick" in flags:
        say(flags["quick"])
        return 0
    for line in _lines(body["model"]):
        try:
            say(line)
        except _Refused as refusal:
            print(refusal, file=sys.stderr)
        except KeyboardInterrupt:
            print("(stopped)", file=sys.stderr)
    return 0


def _lines(model: str) -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - gives `input` its editing and history
        print(f"Chatting with {model}. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line
    if interactive:
        print()


def _show(deltas: Iterator[dict[str, Any]]) -> str:
    """Print the answer as it comes, and return it. The thought goes to stderr, so a pipe gets none of it."""
    answer, thinking = "", False
    dim, plain = (_DIM, _PLAIN) if sys.stderr.isatty() else ("", "")
    try:
        for delta in deltas:
            if thought := delta.get("reasoning"):
                thinking = True
                print(dim + thought.translate(_NO_CONTROLS) + plain, end="", file=sys.stderr, flush=True)
            if text := delta.get("content"):
                if thinking:
                    thinking = False
                    print(file=sys.stderr)
                answer += text
                print(text.translate(_NO_CONTROLS), end="", flush=True)
    finally:
        if answer or thinking:
            print(file=sys.stderr if thinking else sys.stdout, flush=True)
    return answer


class _Server:
    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = None
        if parts is None or parts.scheme not in ("http", "https"):
            raise ConfigError(f"--url must be like {_DEFAULT_URL}, not {url!r}.")
        self._url = url.rstrip("/") if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {key}"} if key else {}
        )
        is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))

    def first_model(self) -> str:
        with self._open("/models") as reply:
            try:
                return str(json.load(reply)["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise ConfigError(f"{self._url} lists no model. Check --url.") from None

    def deltas(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._open("/chat/completions", body) as reply, suppress(OSError, HTTPException):
            for line in reply:
                if line.startswith(b"data: [DONE]"):
                    return
                chunk = json.loads(line[5:]) if line.startswith(b"data:") else {}
                if "error" in chunk:
                    raise _Refused(chunk["error"]["message"])
                yield from (choice["delta"] for choice in chunk.get("choices", ()))
        raise ConfigError("The server closed the connection in the middle of its answer.")

    def _open(self, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        try:
            reply: HTTPResponse = self._opener.open(
                urllib.request.Request(self._url + path, data, self._headers)
            )
        except urllib.error.HTTPError as error:
            try:
                message = json.load(error)["error"]["message"]
            except (ValueError, LookupError, TypeError):
                message = error.reason
            remedy = " Here, give it with --api-key." if error.code == 401 else ""
            raise _Refused(f"The server answered {error.code}: {message}{remedy}") from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise ConfigError(
                f"Cannot reach {self._url}: {cause}. Start `snugllm serve`, or check --url."
            ) from None
        return reply
