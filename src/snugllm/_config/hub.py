"""Turns a model's name into a local folder or GGUF file, downloading only the files that are asked for."""

import logging
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from snugllm._config.gguf.file_names import Role, choose_model, is_gguf
from snugllm._config.gguf.model import read_model
from snugllm._config.gguf.outline import download_outline
from snugllm._config.gguf.selection import first_part, holds_only_gguf, needed_files
from snugllm._config.model.quantization import MODELOPT_FILE
from snugllm._config.model.shards import INDEX_FILE, refuse_lfs_pointer, shard_names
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


def fetch(
    model: str,
    revision: str | None = None,
    *,
    what: Part,
    download_dir: str | None = None,
    role: Role = "model",
    outline_dir: Path | None = None,
) -> Path:
    """The folder or the GGUF file that holds this part of a model, which is local or on the hub.

    `NAME:TAG` picks one of several GGUF files that have this role. With `outline_dir`, a GGUF model on the
    hub is not downloaded: files that hold only its headers are made there.
    """
    try:
        name, tag = _split_tag(model)
        if name and (path := Path(os.path.expanduser(name))).exists():
            if revision and what == "config":
                logger.info("revision has no effect, since the model is local.")
            return _local_part(name, path, tag, what, role)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {model!r}: {error.strerror}. Give a folder that this user may read."
        ) from error
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1 or is_gguf(name):
        raise ConfigError(
            f"There is no {'file' if is_gguf(name) else 'folder'} {name!r}. "
            "Give a model's folder, a GGUF file, or a hub name (owner/name)."
        )

    if outline_dir and (outline := _outline(name, tag, revision, role, download_dir, outline_dir)):
        return outline

    gguf_file = ""

    def choose(files: Collection[str], read: Callable[[str], Path]) -> list[str]:
        nonlocal gguf_file
        gguf_file = _gguf_model(name, files, tag, role)
        return needed_files(gguf_file, files, read) if gguf_file else _choose_part(name, what, files, read)

    def check(listing: _Listing, snapshot: Path) -> None:
        if (chosen := _gguf_model(name, listing.files, tag, role)) and not (snapshot / chosen).exists():
            _check_headers(name, listing, chosen)

    folder = fetch_files(name, revision, choose, download_dir, check)
    return folder / gguf_file


def _outline(
    repo: str, tag: str | None, revision: str | None, role: Role, download_dir: str | None, folder: Path
) -> Path | None:
    """None where the model is not in GGUF, or the hub does not answer."""
    listing = _list_files(repo, revision, _IMPATIENT_S if _home(repo, download_dir).exists() else _PATIENT_S)
    if isinstance(listing, Exception) or not (model := _gguf_model(repo, listing.files, tag, role)):
        return None
    try:
        return _download_outlines(repo, listing, model, folder)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(_explain(error, repo, revision)) from error


def _gguf_model(repo: str, files: Collection[str], tag: str | None, role: Role) -> str:
    """Empty where the repository's safetensors are meant."""
    return choose_model(repo, files, tag, role) if tag or holds_only_gguf(files) else ""


def _download_outlines(repo: str, listing: _Listing, model: str, folder: Path) -> Path:
    from huggingface_hub import hf_hub_url

    def read(name: str) -> Path:
        if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
            raise ConfigError(f"{repo!r} lists the file {name!r:.80}, which lies outside it. Use another.")
        if not path.exists():
            download_outline(hf_hub_url(repo, name, revision=listing.commit), path)
        return path

    for name in needed_files(model, listing.files, read):
        read(name)
    return folder / model


def _check_headers(repo: str, listing: _Listing, model: str) -> None:
    """Refuses a GGUF model of an unsupported type or architecture, before its gigabytes are downloaded."""
    with TemporaryDirectory() as folder:
        try:
            read_model(_download_outlines(repo, listing, model, Path(folder)))
        except ConfigError as error:
            raise ConfigError(str(error).replace(folder, repo)) from None
        except Exception as error:  # the download itself may still work, or else says why not
            logger.debug("Could not read the headers of %s: %s", repo, error)


def _split_tag(model: str) -> tuple[str, str | None]:
    """`owner/name/FILE.gguf` is another way to write `owner/name:FILE.gguf`."""
    if os.path.exists(os.path.expanduser(model)):
        return model, None
    name, _, tag = model.rpartition(":")
    if name:
        return name, tag or None
    steps = model.split("/", 2)
    in_repository = (
        len(steps) == 3 and is_gguf(model) and steps[0][:1].isalnum() and not os.path.isdir(steps[0])
    )
    return ("/".join(steps[:2]), steps[2]) if in_repository else (model, None)


def _local_part(name: str, path: Path, tag: str | None, what: Part, role: Role) -> Path:
    if not path.is_dir():
        return first_part(path) if tag is None else path.parent / choose_model(name, [path.name], tag)
    files = os.listdir(path)
    if tag or not any(own.endswith(".safetensors") for own in files):  # a split set may have its own folder
        files += [file.relative_to(path).as_posix() for file in path.glob("*/*.gguf")]
    has_part = what == "tokenizer" and {"tokenizer.json", "tokenizer_config.json"} <= set(files)
    if tag or (holds_only_gguf(files) and not has_part):
        return path / choose_model(name, files, tag, role)
    for own in (INDEX_FILE,) if what == "weights" else _SMALL_FILES[what]:
        refuse_lfs_pointer(path / own)
    return path


def fetch_files(
    repo: str,
    revision: str | None,
    choose: Chooser,
    download_dir: str | None = None,
    check: Callable[[_Listing, Path], None] | None = None,
) -> Path:
    """A folder with the chosen files of a repository on the hub, all from one commit.

    `choose` raises ConfigError if what it needs is not there. When the hub does not answer, it picks from the
    files that are cached. `check` is shown the listing and that folder, before any download.
    """
    home = _home(repo, download_dir)
    ref = home / "refs" / (revision or "main")
    cached = _cached_folder(home, ref, choose)
    listing = _list_files(repo, revision, _IMPATIENT_S if cached else _PATIENT_S)
    if isinstance(listing, Exception):
        if cached is None:
            _list_files.cache_clear()  # the user may put it right and try again
            raise ConfigError(_explain(listing, repo, revision))
        logger.info("The hub did not list %s, so its cached files will serve.", repo)
        return cached

    snapshot = home / "snapshots" / listing.commit
    if check:
        check(listing, snapshot)
    download = partial(_download, repo, listing.commit, home.parent)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(download, choose(listing.files, download)))
    if revision != listing.commit:
        _point(ref, listing.commit)
    return snapshot


def _home(repo: str, download_dir: str | None) -> Path:
    """In the hub's cache. It has a folder for each commit, and a file that names each branch's commit."""
    from huggingface_hub import constants

    return Path(download_dir or constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"


def _choose_part(model: str, what: Part, files: Collection[str], read: Callable[[str], Path]) -> list[str]:
    if what == "weights":
        names = shard_names(files, read(INDEX_FILE) if INDEX_FILE in files else None)
    else:
        names = [name for name in _SMALL_FILES[what] if name in files and _SMALL_FILES[what][0] in files]
    if not names:
        needed = "safetensors weights" if what == "weights" else _SMALL_FILES[what][0]
        raise ConfigError(f"{model!r} has no {needed} on the hub. Use a repository that does.")
    return names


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
