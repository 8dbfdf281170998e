"""Turns a model's name into a local folder, downloading only the files that are asked for."""

import logging
import os
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from snugllm._config.model.quantization import MODELOPT_FILE
from snugllm._config.model.shards import INDEX_FILE, refuse_gguf, refuse_lfs_pointer, shard_names, shards_of
from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)

Part = Literal["config", "tokenizer", "weights"]

_SMALL_FILES = {
    "config": ("config.json", "generation_config.json", "processor_config.json", MODELOPT_FILE),
    "tokenizer": (
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
    ),
}
_PATIENT_S = 30.0
_IMPATIENT_S = 2.0  # where a cached copy can stand in


class _Listing(NamedTuple):
    commit: str
    files: frozenset[str]


def fetch(model: str, revision: str | None = None, *, what: Part, download_dir: str | None = None) -> Path:
    """A folder that holds this part of the model, which is a local folder or a name on the hub."""
    folder = Path(os.path.expanduser(model))
    try:
        if model and folder.is_dir():
            _check_folder(folder, what)
            if revision and what == "config":
                logger.info("revision has no effect, since the model is a local folder.")
            return folder
    except OSError as error:
        raise ConfigError(
            f"Cannot read {model!r}: {error.strerror}. Give a folder that this user may read."
        ) from error
    refuse_gguf(model, [model, re.sub(r"(?i)-gguf:.*", ".gguf", model)])  # a file, or "owner/name-GGUF:Q4_0"
    if folder.is_file():
        raise ConfigError(f"{model!r} is a file. Give the folder that holds config.json and the safetensors.")
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ConfigError(f"There is no folder {model!r}. Give a model's folder, or a hub name (owner/name).")

    cached = _cached_folder(model, revision, what, download_dir)
    listing = _list_files(model, revision, _IMPATIENT_S if cached else _PATIENT_S)
    if isinstance(listing, _Listing):
        return _download(model, revision, listing, what, download_dir)
    if cached is None:
        _list_files.cache_clear()  # the user may put it right and try again
        raise ConfigError(_explain(listing, model, revision))
    logger.info("The hub did not list %s, so its cached %s will serve.", model, what)
    return cached


def _check_folder(folder: Path, what: Part) -> None:
    files = os.listdir(folder)
    if what == "config" and "config.json" not in files:
        refuse_gguf(str(folder), files)
    for name in (INDEX_FILE,) if what == "weights" else _SMALL_FILES[what]:
        refuse_lfs_pointer(folder / name)


@cache
def _list_files(model: str, revision: str | None, timeout: float) -> _Listing | Exception:
    """Remembered, so that a model's three parts cost one request, or one timeout."""
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(model, revision=revision, timeout=timeout)
    except Exception as error:  # the HTTP library, and so its error types, differs by hub release
        return error
    return _Listing(str(info.sha), frozenset(file.rfilename for file in info.siblings or ()))


def _download(model: str, revision: str | None, listing: _Listing, what: Part, cache_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    def folder_with(names: Collection[str]) -> Path:
        if not names:
            refuse_gguf(model, listing.files)
            needed = "safetensors weights" if what == "weights" else _SMALL_FILES[what][0]
            raise ConfigError(f"{model!r} has no {needed} on the hub. Use a repository that does.")
        paths = [try_to_load_from_cache(model, name, cache_dir, listing.commit) for name in names]
        if all(isinstance(path, str) for path in paths):
            return Path(str(paths[0])).parent
        try:
            return Path(
                snapshot_download(model, revision=revision, cache_dir=cache_dir, allow_patterns=list(names))
            )
        except Exception as error:
            raise ConfigError(_explain(error, model, revision)) from error

    if what != "weights":
        return folder_with([name for name in _SMALL_FILES[what] if name in listing.files])
    index = folder_with([INDEX_FILE]) / INDEX_FILE if INDEX_FILE in listing.files else None
    return folder_with(shard_names(listing.files, index))


def _cached_folder(model: str, revision: str | None, what: Part, cache_dir: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in (INDEX_FILE, "model.safetensors") if what == "weights" else _SMALL_FILES[what][:1]:
        try:
            path = try_to_load_from_cache(model, name, cache_dir, revision)
        except ValueError:  # not a valid hub name
            return None
        if isinstance(path, str):
            folder = Path(path).parent
            # An interrupted download cannot stand in: the hub must be waited for, to finish it.
            shards = shards_of(folder) if what == "weights" else ()
            return folder if all((folder / shard).exists() for shard in shards) else None
    return None


def _explain(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{model!r} is gated. Accept its terms at https://huggingface.co/{model} and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model!r} has no revision {revision!r}. Give one of its branches, tags or commits."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model!r} is not a folder and is not fully cached. Unset HF_HUB_OFFLINE to download it."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"{model!r} is neither a folder nor a model that the hub will serve. "
            "Check the name, and set HF_TOKEN if it is private."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"Could not download {model!r} ({cause}). Check the network and the disk, or give a local folder."
