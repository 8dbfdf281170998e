"""The server's own options, under vLLM's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: Sequence[str] = ()  # the model's own name, if empty
    api_key: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    root_path: str = ""
    disable_fastapi_docs: bool = False
    max_num_queued_reqs: int = 16384
    shutdown_timeout: float = 60.0

    chat_template: str | None = None  # the Jinja source
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: str | None = None  # None chooses from the tokenizer
    tool_call_parser: str | None = None  # likewise
    enable_auto_tool_choice: bool = True
    exclude_tools_when_tool_choice_none: bool = False
