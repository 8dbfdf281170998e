"""A model's tokenizer and chat template, read from its folder."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import tokenizers

from snugllm._config.model_files import read_bytes, read_json
from snugllm._errors import ConfigError, RequestError
from snugllm._frontend.text.chat_messages import Message
from snugllm._frontend.text.chat_template import ChatTemplate, RenderedChat
from snugllm._frontend.text.control_tokens import drop_guards_when_encoding
from snugllm._frontend.text.token_bytes import TokenBytes

_CACHED_TEMPLATES = 16
_TAG = re.compile(r"<.+>|\[.+\]")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """Offers the commonly used part of a transformers tokenizer, under the same names.

    With `allow_control_tokens`, a marker in a conversation's text is read as its token.
    """

    def __init__(self, folder: Path, allow_control_tokens: bool = False) -> None:
        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._backend = _load_backend(folder, config)
        drop_guards_when_encoding(self._backend)
        self._folder, self._allows_control_tokens = folder, allow_control_tokens
        self._named_tokens = _named_tokens(config)
        self._templates = _load_templates(folder, config)

        self.bos_token = self._named_tokens.get("bos_token")
        self.eos_token = self._named_tokens.get("eos_token")
        self.pad_token = self._named_tokens.get("pad_token")
        self.bos_token_id = self.token_id(self.bos_token)
        self.eos_token_id = self.token_id(self.eos_token)
        self.pad_token_id = self.token_id(self.pad_token)
        self.chat_template = self._templates.get("default")

        added = self._backend.get_added_tokens_decoder()
        self.all_special_ids: list[int] = sorted(i for i, token in added.items() if token.special)
        self._added_tokens: dict[str, bool] = {token.content: token.special for token in added.values()}
        self._all_bytes = TokenBytes(self._backend)
        self._plain_bytes = TokenBytes(self._backend, hidden=frozenset(self.all_special_ids))
        self.spelling = cache(self._spell)
        self._template = lru_cache(_CACHED_TEMPLATES)(self._compile_template)
        # Gemma 4's tokenizer leaves <bos> to its template, but the model needs one before any text.
        self._needs_bos = "bos_token" in (self.chat_template or "")

    def __reduce__(self) -> tuple[object, ...]:
        """Another process reads the files again, since compiled templates cannot be pickled."""
        return Tokenizer, (self._folder, self._allows_control_tokens)

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """With `add_special_tokens`, a model that has a start token gets exactly one."""
        try:
            # The batch form lets other threads run meanwhile.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError):
            raise RequestError("The prompt must be valid Unicode text, with no lone surrogates.") from None
        ids: list[int] = encoding.ids
        if not add_special_tokens:
            return ids
        if ids[:2] == [self.bos_token_id] * 2:
            return ids[1:]
        return self._with_bos(ids)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else list(token_ids)
        (text,) = self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)  # as in `encode`
        return str(text)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        return (
            self.token_id(tokens) if isinstance(tokens, str) else [self.token_id(token) for token in tokens]
        )

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str | None] | None:
        piece = self._backend.id_to_token
        return piece(ids) if isinstance(ids, int) else [piece(i) for i in ids]

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> str | list[int]:
        """The conversation as token ids, or as text if `tokenize` is false."""
        rendered = self.render_chat(
            conversation,
            tools=tools,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        return self.encode_chat(rendered.guarded_text) if tokenize else rendered.text

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> RenderedChat:
        """The text of a conversation. `variables` reach the template only, so a client may supply them."""
        source = chat_template or (self._templates.get("tool_use") if tools else None) or self.chat_template
        if source is None:
            raise RequestError(
                "This model has no chat template. Give it one, use an instruction-tuned model, "
                "or send a plain prompt."
            )
        try:
            template = self._template(source)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        return template.render(
            messages,
            tools,
            variables or {},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )

    def encode_chat(self, rendered: str) -> list[int]:
        """The ids of a rendered conversation, whose template has written the special tokens."""
        return self._with_bos(self.encode(rendered, add_special_tokens=False))

    def reply_end_ids(self, chat_template: str | None = None) -> list[int]:
        """The control tokens with which the chat template ends a reply."""
        if (source := chat_template or self.chat_template) is None:
            return []
        try:
            endings = self._template(source).reply_endings()
        except ConfigError:  # only chats need the template, and they will say what is wrong with it
            return []
        tokens = self._control_tokens(source)
        ends = [token for ending in endings for token in tokens if ending.lstrip().startswith(token)]
        return [token for token in map(self.token_id, ends) if token is not None]

    def token_bytes(self, skip_special_tokens: bool = False) -> Mapping[int, bytes]:
        """What each token id adds to a text."""
        return self._plain_bytes if skip_special_tokens else self._all_bytes

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def token_id(self, token: str | None) -> int | None:
        token_id: int | None = None if token is None else self._backend.token_to_id(token)
        return token_id

    def _spell(self, token_id: int) -> str:
        return self._all_bytes[token_id].decode(errors="replace")

    def _compile_template(self, source: str) -> ChatTemplate:
        guarded = [] if self._allows_control_tokens else self._control_tokens(source)
        return ChatTemplate(source, self._named_tokens, guarded)

    def _control_tokens(self, template: str) -> list[str]:
        """Qwen's <think> and <tool_call> are not marked special. Gemma 3's <table> is no control token."""
        return [
            token
            for token, is_special in self._added_tokens.items()
            if is_special or token.startswith("<|") or (_TAG.fullmatch(token) and token in template)
        ]

    def _with_bos(self, ids: list[int]) -> list[int]:
        if self._needs_bos and self.bos_token_id is not None and ids[:1] != [self.bos_token_id]:
            return [self.bos_token_id, *ids]
        return ids


def _load_backend(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if (content := read_bytes(path)) is None:
        raise ConfigError(
            f"{folder} has no tokenizer.json. Point `tokenizer` at a model that has one, "
            "or set skip_tokenizer_init and send token ids."
        )
    try:
        backend = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"Cannot read {path}: {error}. Download it again.") from None
    # Some files keep the settings they were trained with, which would cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    # Fine-tunes sometimes list their new tokens only in the config.
    for _, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if backend.token_to_id(token["content"]) is None:
            flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    return backend


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like, which templates use by name."""
    extra = config.get("extra_special_tokens")
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in {**config, **(extra if isinstance(extra, dict) else {})}.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _load_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """The chat templates by name. Most models have only the default one."""
    if (path := folder / "chat_template.jinja").is_file():
        try:
            return {"default": path.read_text(encoding="utf-8")}
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    listed = (
        config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template") or []
    )
    if isinstance(listed, str):
        return {"default": listed}
    return {entry["name"]: entry["template"] for entry in listed}
