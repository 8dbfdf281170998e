"""The server's own options, under vLLM's names."""

import json
import re
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from snugllm._config.declaration import option
from snugllm._config.options import PromptOptions
from snugllm._frontend.text.markup import CALL_SYNTAXES, THOUGHT_SYNTAXES


def _json_list(words: Any) -> Any:
    """vLLM takes these lists as one word of JSON."""
    with suppress(ValueError, TypeError):
        (word,) = words
        if isinstance(items := json.loads(word), list):
            return items
    return words


def _as_words(entries: Any) -> Any:
    """A config file may give an object where the command line has its JSON."""
    return (
        [json.dumps(e) if isinstance(e, Mapping) else e for e in entries]
        if isinstance(entries, list)
        else entries
    )


def _origins(words: Any) -> Any:
    """As browsers write them, which is not how their address bars do."""
    if not isinstance(origins := _json_list(words), list):
        return origins
    return [
        re.sub(r"^(https?://.+?)/?$", lambda url: url[1].lower(), o) if isinstance(o, str) else o
        for o in origins
    ]


def _as_prefix(path: Any) -> Any:
    return f"/{path.strip('/')}".rstrip("/") if isinstance(path, str) else path


def _trimmed(keys: Any) -> Any:
    """A key from a file often ends in a newline, which no header can carry."""
    return [key.strip() if isinstance(key, str) else key for key in keys] if isinstance(keys, list) else keys


def _tls_loads(
    ssl_certfile: str | None, ssl_keyfile: str | None, ssl_ca_certs: str | None, ssl_cert_reqs: int
) -> str | None:
    if ssl_certfile is None:
        is_wanted = ssl_keyfile or ssl_ca_certs or ssl_cert_reqs
        return "TLS needs a certificate. Give --ssl-certfile too." if is_wanted else None
    if ssl_cert_reqs and not ssl_ca_certs:
        return "--ssl-cert-reqs needs the authority that signs clients. Give --ssl-ca-certs too."
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(ssl_certfile, ssl_keyfile, password="")
        if ssl_ca_certs:
            context.load_verify_locations(ssl_ca_certs)
    except OSError as error:
        return (
            f"Cannot load the TLS files: {error.strerror}. --ssl-certfile, --ssl-keyfile and --ssl-ca-certs "
            "take PEM files, with no password on the key."
        )
    return None


def _only_followers_are_headless(headless: bool, node_rank: int) -> str | None:
    if headless and not node_rank:
        return "--headless is for the hosts that follow host 0. Give --node-rank, or leave it out."
    return None


def _replicas_share_a_host(
    data_parallel_size: int, data_parallel_size_local: int | None, nnodes: int
) -> str | None:
    if data_parallel_size_local not in (None, data_parallel_size) or (data_parallel_size > 1 and nnodes > 1):
        return (
            "Replicas share one host, so --nnodes must be 1, and --data-parallel-size-local must be all of "
            "them. Past that, put a router before the servers."
        )
    return None


def _adapters_have_room(lora_modules: Sequence[str], enable_lora: bool) -> str | None:
    if lora_modules and not enable_lora:
        return "--lora-modules needs room for adapters. Give --enable-lora too."
    return None


@dataclass(frozen=True)
class ServerOptions(PromptOptions):
    RULES = (_tls_loads, _only_followers_are_headless, _replicas_share_a_host, _adapters_have_room)

    host: str = option("127.0.0.1", "the address to listen on")
    port: int = option(8000, "0 takes a free one, which the log shows", least=0, most=65535)
    served_model_name: Sequence[str] = option(
        (), "what clients call the model, in place of MODEL; replies carry the first"
    )
    lora_modules: Sequence[str] = option(
        (),
        "adapters, which a request chooses by its model; needs --enable-lora",
        settle=_as_words,
        metavar="NAME=PATH",
    )
    api_key: Sequence[str] = option(
        (),
        "clients must send one of these; by default, $VLLM_API_KEY",
        settle=_trimmed,
        secret=True,
        guard=True,
    )
    allowed_origins: Sequence[str] = option(
        (),
        "the web pages that may call the server, as words or a JSON list",
        settle=_origins,
        metavar="URL",
    )
    allowed_methods: Sequence[str] = option(("*",), "the methods that those pages may use", settle=_json_list)
    allowed_headers: Sequence[str] = option(
        ("*",), "the headers that those pages may send", settle=_json_list
    )
    allow_credentials: bool = option(False, "let those pages send cookies")
    ssl_certfile: str | None = option(
        None, "serve HTTPS with this PEM certificate", metavar="FILE", guard=True
    )
    ssl_keyfile: str | None = option(None, "the certificate's key", metavar="FILE", guard=True)
    ssl_ca_certs: str | None = option(
        None, "the authorities that sign clients' certificates", metavar="FILE", guard=True
    )
    ssl_cert_reqs: int = option(
        0, "a client's certificate: 0 none, 1 optional, 2 required", least=0, most=2, guard=True
    )
    root_path: str = option("", "a proxy's prefix to paths, which it may strip or leave", settle=_as_prefix)
    disable_fastapi_docs: bool = option(False, "serve no OpenAPI page")
    data_parallel_size: int = option(
        1,
        "the engines behind this port, each with the whole model and GPUs of its own",
        least=1,
        most=256,
        short="-dp",
    )
    data_parallel_size_local: int | None = option(None, "must be the same, if given", least=0, short="-dpl")
    max_num_queued_reqs: int = option(16384, "past this many open sequences, answer 429", least=1)
    shutdown_timeout: float = option(
        60.0, "the seconds that open requests may run on after SIGTERM", least=0, metavar="SECONDS"
    )
    disable_uvicorn_access_log: bool = option(False, "log no line for each request")
    disable_access_log_for_endpoints: str = option(
        "", "paths to leave out of that log, like /health,/metrics", metavar="PATHS"
    )
    uvicorn_log_level: str = option(
        "info",
        "of the HTTP server; above info, requests are not logged",
        choices=("trace", "debug", "info", "warning", "error", "critical"),
        settle=lambda level: str(level).lower(),
    )
    enable_force_include_usage: bool = option(
        False, "every chunk of a chat or completion stream counts its tokens, whatever stream_options says"
    )
    sse_keep_alive_interval: float | None = option(
        None,
        "the seconds after which a silent stream shows that it lives: by default 15 on /v1/messages and "
        "/v1/responses, and elsewhere 0, which is never",
        least=0,
        metavar="SECONDS",
    )
    headless: bool = option(False, "serve no HTTP, which any --node-rank but 0 implies")

    # Chat
    default_chat_template_kwargs: Mapping[str, Any] = option(
        {}, 'variables for the template, like {"enable_thinking": true}; those of a request outrank them'
    )
    reasoning_parser: str | None = option(
        None, "how thoughts are marked, by default as the model does", choices=THOUGHT_SYNTAXES
    )
    tool_call_parser: str | None = option(
        None, "how tool calls are marked, by default as the model does", choices=CALL_SYNTAXES
    )
    enable_auto_tool_choice: bool = option(True, "let the model choose to call a tool")
    exclude_tools_when_tool_choice_none: bool = option(
        False, 'with tool_choice "none", leave the tools out of the prompt'
    )
