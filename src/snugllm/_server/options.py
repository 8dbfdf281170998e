"""The server's own options, under vLLM's names."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from snugllm._config.declaration import Options, option
from snugllm._frontend.text.markup import CALL_SYNTAXES, THOUGHT_SYNTAXES


def _json_list(words: Any) -> Any:
    """vLLM takes these lists as one word of JSON."""
    with suppress(ValueError, TypeError):
        (word,) = words
        if isinstance(items := json.loads(word), list):
            return items
    return words


@dataclass(frozen=True)
class ServerOptions(Options):
    host: str = option("127.0.0.1", "the address to listen on")
    port: int = option(8000, "0 takes a free one", least=0, most=65535)
    served_model_name: Sequence[str] = option((), "what clients call the model, in place of MODEL")
    api_key: Sequence[str] = option(
        (), "clients must send one of these; by default, $VLLM_API_KEY", secret=True
    )
    allowed_origins: Sequence[str] = option(
        (), "the web pages that may call the server", settle=_json_list, metavar="URL"
    )
    allowed_methods: Sequence[str] = option(("*",), "that those pages may use", settle=_json_list)
    allowed_headers: Sequence[str] = option(("*",), "that those pages may send", settle=_json_list)
    allow_credentials: bool = option(False, "let those pages send cookies")
    ssl_certfile: str | None = option(None, "serve HTTPS with this certificate", metavar="FILE")
    ssl_keyfile: str | None = option(None, "the certificate's key", metavar="FILE")
    ssl_ca_certs: str | None = option(None, "the authorities that sign clients' certificates", metavar="FILE")
    ssl_cert_reqs: int = option(0, "a client's certificate: 0 none, 1 optional, 2 required", least=0, most=2)
    root_path: str = option("", "the prefix that a proxy strips from paths")
    disable_fastapi_docs: bool = option(False, "serve no OpenAPI page")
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
    )
    headless: bool = option(False, "serve no HTTP, which any --node-rank but 0 implies")

    # Chat
    chat_template: str | None = option(
        None, "a Jinja file, or its text, in place of the model's template", metavar="FILE"
    )
    default_chat_template_kwargs: Mapping[str, Any] = option(
        {}, 'variables for the template, like {"enable_thinking": true}'
    )
    override_generation_config: Mapping[str, Any] = option({}, 'sampling defaults, like {"temperature": 0.5}')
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
