"""What a model's generation_config.json recommends."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugllm._config.model_files import read_json
from snugllm._errors import ConfigError, RequestError
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm.sampling_params import SamplingParams

_FILE = "generation_config.json"
_PARAM_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class GenerationDefaults:
    params: Mapping[str, Any]  # under SamplingParams' names; only those that the file sets
    suppressed_token_ids: tuple[int, ...]


def read_defaults(
    model_folder: Path, source: str = "auto", overrides: Mapping[str, Any] | None = None
) -> GenerationDefaults:
    """`source` says where sampling defaults come from: "auto" (the model), "vllm" (nowhere) or a folder.

    `overrides` stand in for entries of the file. The suppressed tokens are always the model's own.
    """
    own = model_folder / _FILE
    params: dict[str, Any] = {}
    if source != "vllm":
        path = own if source == "auto" else _file_in(source)
        params = _read_params(read_json(path), path)
    if unknown := sorted((overrides or {}).keys() - _PARAM_NAMES.keys()):
        raise ConfigError(
            f"override_generation_config takes {', '.join(_PARAM_NAMES)}, but not {unknown[0]}."
        )
    params |= _read_params(overrides or {}, "override_generation_config")
    return GenerationDefaults(params, _read_ids(read_json(own), "suppress_tokens", own))


def read_eos_ids(
    model_folder: Path, tokenizer: Tokenizer | None, chat_template: str | None = None
) -> tuple[int, ...]:
    """The ids that end an answer: the tokenizer's own, those of the model's files, and the chat template's.

    All count, since a checkpoint that was saved again often lacks some, and would run on into the next turn.
    """
    config = read_json(model_folder / "config.json")
    places = read_json(model_folder / _FILE), config, config.get("text_config")
    ids = [token for place in places for token in _read_ids(place, "eos_token_id", model_folder)]
    if tokenizer is not None:
        own = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        ids = [*own, *ids, *tokenizer.reply_end_ids(chat_template)]
    return tuple(token for token in dict.fromkeys(ids) if token >= 0)


def _file_in(folder: str) -> Path:
    if not (path := Path(folder, _FILE)).is_file():
        raise ConfigError(
            f'generation_config must be "auto", "vllm" or a folder with a {_FILE}, not {folder!r}.'
        )
    return path


def _read_params(config: Mapping[str, Any], place: object) -> dict[str, Any]:
    params = {ours: config[theirs] for theirs, ours in _PARAM_NAMES.items() if config.get(theirs) is not None}
    try:
        SamplingParams(**params)
    except RequestError as error:
        raise ConfigError(f"In {place}, {error}") from None
    return params


def _read_ids(config: object, key: str, path: Path) -> tuple[int, ...]:
    value = config.get(key) if isinstance(config, Mapping) else None
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ConfigError(f"In {path}, {key} must hold token ids, not {value!r}.")
    return tuple(ids)
