"""The tokenizer.json and tokenizer_config.json that a GGUF model's vocabulary amounts to."""

from typing import Any

from snugllm._config.gguf.model import GgufModel
from snugllm._config.gguf.pre_tokenizers import PRE_TOKENIZERS
from snugllm._errors import ConfigError

Json = dict[str, Any]

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "\u2581"
_NAMED = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# A file gives one end id where its checkpoint had several, so the others are found by name.
_GEMMA4_ENDS = ("<eos>", "<turn|>", "<|tool_response>")
_ENDS = (
    *("<eos>", "<end_of_turn>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|endoftext|>", "<|end|>"),
)
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens swallow the spaces after them
_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # types of token
_LONGEST_MERGED = 256  # characters; finding a token's merges takes time by the square of its length


def token_ids(model: GgufModel, names: tuple[str, ...]) -> dict[str, int]:
    """Of the tokens among these that the vocabulary has."""
    tokens = _tokens(model) if f"{_PREFIX}tokens" in model.header.arrays else []
    return {name: tokens.index(name) for name in names if name in tokens}


def end_ids(model: GgufModel) -> list[int]:
    fields = model.header.fields
    keys = (f"{_PREFIX}{name}_token_id" for name in ("eos", "eot", "eom"))
    given = [fields.count(key, least=0) for key in keys if key in fields]
    named = token_ids(model, _GEMMA4_ENDS if model.architecture.startswith("gemma4") else _ENDS)
    return list(dict.fromkeys([*given, *named.values()]))


def tokenizer_config(model: GgufModel) -> Json:
    fields = model.header.fields
    templates = [
        {"name": key.removeprefix(_TEMPLATE).lstrip(".") or "default", "template": fields.text(key)}
        for key in fields.values
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    ]
    return {**_named_tokens(model, _tokens(model)), "chat_template": templates}


def tokenizer_json(model: GgufModel) -> Json:
    kind, tokens = model.header.fields.text(f"{_PREFIX}model"), _tokens(model)
    if kind not in ("gemma4", "llama", "gpt2"):
        raise _unsupported(model, f"the tokenizer {kind!r:.40}")
    types = model.header.items(f"{_PREFIX}token_type", int, len(tokens))
    # SentencePiece's own unused pieces are tokens still, but the converter's padding is not.
    vocab = {
        token: index
        for index, token in enumerate(tokens)
        if types[index] != _UNUSED or not token.startswith("[PAD")
    }
    named = _named_tokens(model, tokens)
    steps = _byte_level(model) if kind == "gpt2" else _sentencepiece(model, named.get("unk_token"))
    if kind == "llama":
        merges = _merges_from_scores(vocab, model.header.items(f"{_PREFIX}scores", float, len(tokens)))
    else:
        merges = model.header.items(f"{_PREFIX}merges", str)
    bos = named.get("bos_token") if _adds_bos(model, kind) else None
    return steps | {
        "version": "1.0",
        "added_tokens": _added_tokens(model, kind, tokens, types),
        "post_processor": _starting_with(bos, vocab[bos]) if bos in vocab else None,
        "model": steps["model"] | {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def _tokens(model: GgufModel) -> list[str]:
    if f"{_PREFIX}tokens" not in model.header.arrays:
        raise ConfigError(f"{model.path} has no vocabulary. Point `tokenizer` at the original model.")
    return model.header.items(f"{_PREFIX}tokens", str)


def _named_tokens(model: GgufModel, tokens: list[str]) -> dict[str, str]:
    fields = model.header.fields
    ids = {
        name: fields.count(f"{_PREFIX}{key}_token_id", len(tokens), least=0) for name, key in _NAMED.items()
    }
    return {name: tokens[index] for name, index in ids.items() if index < len(tokens)}


def _added_tokens(model: GgufModel, kind: str, tokens: list[str], types: list[int]) -> list[Json]:
    """Those that are matched whole. In Gemma 4 all are special, whatever type the converter gave them."""
    gemma4, strips = kind == "gemma4", (model.architecture, kind) == ("phi3", "llama")
    whole, ends = (_UNKNOWN, _CONTROL, _USER_DEFINED), _GEMMA4_ENDS * gemma4
    return [
        {
            "id": index,
            "content": token,
            "special": gemma4 or own != _USER_DEFINED,
            "rstrip": strips and token not in _PHI3_UNSTRIPPED,
            **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
        }
        for index, (token, own) in enumerate(zip(tokens, types, strict=True))
        if own in whole or token in ends
    ]


def _adds_bos(model: GgufModel, kind: str) -> bool:
    """Gemma 4 needs its start token, though some of its files say otherwise."""
    fields = model.header.fields
    usual = kind == "llama" or (kind == "gpt2" and PRE_TOKENIZERS[_pre_tokenizer(model)].adds_bos)
    return kind == "gemma4" or fields.flag(f"{_PREFIX}add_bos_token", usual)


def _starting_with(token: str, token_id: int) -> Json:
    start, text = {"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }


def _sentencepiece(model: GgufModel, unknown: str | None) -> Json:
    def replace(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizer = replace(" ", _SPACE)
    decoders = [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.header.fields.flag(f"{_PREFIX}add_space_prefix", not model.architecture.startswith("gemma")):
        normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": _SPACE}, normalizer]}
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": normalizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True},
    }


def _merges_from_scores(vocab: dict[str, int], scores: list[float]) -> list[Any]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    merged = (token for token in vocab if len(token) <= _LONGEST_MERGED)
    return [
        (token[:cut], token[cut:])
        for token in sorted(merged, key=lambda token: -scores[vocab[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _pre_tokenizer(model: GgufModel) -> str:
    """The file has only a name for how text is cut into words."""
    if (name := model.header.fields.text(f"{_PREFIX}pre", "default")) not in PRE_TOKENIZERS:
        raise _unsupported(model, f"the pre-tokenizer {name!r:.40}")
    return name


def _byte_level(model: GgufModel) -> Json:
    rules = PRE_TOKENIZERS[_pre_tokenizer(model)]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rules.patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if rules.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
        "model": {"ignore_merges": rules.whole_words},
    }


def _unsupported(model: GgufModel, what: str) -> ConfigError:
    return ConfigError(
        f"{model.path} names {what}, which is not supported. Point `tokenizer` at the original model."
    )
