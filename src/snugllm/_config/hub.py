"""Turns a model's name into a local folder, downloading only the files that are asked for."""

import logging
import os
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from snugllm._config.model.quantization import MODELOPT_FILE
from snugllm._config.model.shards import INDEX_FILE, refuse_gguf, refuse_lfs_pointer, shard_names
from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)

Part = Literal["config", "tokenizer", "weights"]
# Picks from a repository's files. It may read one, through the function that it is given.
Chooser = Callable[[Collection[str], Callable[[str], Path]], Collection[str]]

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
_PARALLEL_DOWNLOADS = 8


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

    return fetch_files(model, revision, partial(_choose_part, model, what), download_dir)


def fetch_files(repo: str, revision: str | None, choose: Chooser, download_dir: str | None = None) -> Path:
    """A folder with the chosen files of a repository on the hub, all from one commit.

    `choose` raises ConfigError if what it needs is not there. When the hub does not answer, it picks from the
    files that are cached.
    """
    from huggingface_hub import constants

    cache_dir = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
    # The hub's cache has a folder for each commit, and a file for each branch or tag that names its commit.
    home = cache_dir / f"models--{repo.replace('/', '--')}"
    ref = home / "refs" / (revision or "main")
    cached = _cached_folder(home, ref, choose)
    listing = _list_files(repo, revision, _IMPATIENT_S if cached else _PATIENT_S)
    if isinstance(listing, Exception):
        if cached is None:
            _list_files.cache_clear()  # the user may put it right and try again
            raise ConfigError(_explain(listing, repo, revision))
        logger.info("The hub did not list %s, so its cached files will serve.", repo)
        return cached

    download = partial(_download, repo, listing.commit, cache_dir)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(download, choose(listing.files, download)))
    if revision != listing.commit:
        _point(ref, listing.commit)
    return home / "snapshots" / listing.commit


def _choose_part(model: str, what: Part, files: Collection[str], read: Callable[[str], Path]) -> list[str]:
    if what == "weights":
        names = shard_names(files, read(INDEX_FILE) if INDEX_FILE in files else None)
    else:
        names = [name for name in _SMALL_FILES[what] if name in files and _SMALL_FILES[what][0] in files]
    if not names:
        refuse_gguf(model, files)
        needed = "safetensors weights" if what == "weights" else _SMALL_FILES[what][0]
        raise ConfigError(f"{model!r} has no {needed} on the hub. Use a repository that does.")
    return names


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


def _download(repo: str, commit: str, cache_dir: Path, name: str) -> Path:
    """File by file, since `snapshot_download` needs a route that some mirrors do not serve."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, revision=commit, cache_dir=cache_dir))
    except Exception as error:
        raise ConfigError(_explain(error, repo, commit)) from error


def _point(ref: Path, commit: str) -> None:
    """A download by commit leaves no such record, and without it the name finds nothing offline."""
    with suppress(OSError):  # a full cache may be read-only
        if not ref.exists() or ref.read_text() != commit:
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{ref.name}.{os.getpid()}.tmp")
            draft.write_text(commit)
            draft.replace(ref)


def _cached_folder(home: Path, ref: Path, choose: Chooser) -> Path | None:
    """An interrupted download cannot stand in: the hub must be waited for, to finish it."""
    with suppress(OSError, ValueError):
        folder = home / "snapshots" / (ref.read_text() if ref.is_file() else ref.name)
        files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        if files and files.issuperset(choose(files, folder.joinpath)):
            return folder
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
