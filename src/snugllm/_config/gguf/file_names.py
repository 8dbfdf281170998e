"""Picks among the GGUF files of a folder or a repository by their names, which are relative paths."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from pathlib import PurePosixPath
from typing import Literal

from snugllm._errors import ConfigError

Role = Literal["model", "projector", "drafter", "table", "imatrix", "other"]

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_ROLES: dict[Role, str] = {
    "projector": r"mmproj",
    "drafter": r"^mtp[-_]|[-_.]mtp\.gguf$",
    "table": r"^ple-",
    "other": r"^imatrix|^(eagle3|dflash|dspark)-|^\.",
    "imatrix": r"imatrix\.gguf$",  # an importance matrix, or a model that was quantized with one
}
_PRECISIONS = ("bf16", "f16", "f32")  # of a projector, the best first: it was trained in bfloat16


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def with_role(files: Collection[str], role: Role) -> list[str]:
    """The first part of a split set stands for it."""
    return sorted({parts_of(name)[0] for name in files if is_gguf(name) and _role_of(name) == role})


def _role_of(name: str) -> Role:
    own = PurePosixPath(name).name.lower()
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, own)), "model")


def parts_of(name: str) -> list[str]:
    """Every file of the split set that this one belongs to, or else itself."""
    part = _PART.search(name)
    if part is None or not 0 < int(part[1]) <= int(part[2]):
        return [name]
    return [_PART.sub(f"-{index + 1:05}-of-{part[2]}", name) for index in range(int(part[2]))]


def choose_model(place: str, files: Collection[str], tag: str | None, role: Role = "model") -> str:
    """The one file that the tag names: a file's name, or a part of it such as Q4_K_M."""
    if tag and is_gguf(tag):
        found = [name for name in files if tag.lower() in (name.lower(), PurePosixPath(name).name.lower())]
        if len(found) == 1:
            return parts_of(found[0])[0]
    roles: tuple[Role, ...] = role, "model", "imatrix", "drafter"
    candidates = next(filter(None, (with_role(files, own) for own in roles)), None)
    if not candidates:
        raise ConfigError(f"{place!r} has no GGUF model. Give a folder or a repository that has one.")
    matching = _tagged(candidates, tag) if tag else candidates
    if len(matching) == 1:
        return matching[0]
    fault = "several GGUF models" if matching else "no GGUF model"
    raise ConfigError(
        f"{place!r} has {fault}{f' with the tag {tag!r}' if tag else ''}. Name one as {place}:TAG, "
        f"where TAG is one of these files or the type in its name: {', '.join(matching or candidates)}."
    )


def _tagged(names: list[str], tag: str) -> list[str]:
    """Q4_K does not find Q4_K_M. Q4_K_M finds UD-Q4_K_M only where there is no plain one."""
    for start in r"(?<!ud-)(?<![a-z0-9])", r"(?<![a-z0-9])":
        pattern = re.compile(rf"{start}{re.escape(tag)}(?=[-./]|$)", re.IGNORECASE)
        if found := [name for name in names if pattern.search(name)]:
            return found
    return []


def companions(model: str, files: Collection[str], role: Role) -> list[str]:
    """The files with this role that may go with a model, the likeliest first."""
    own = PurePosixPath(model)

    def rank(name: str) -> tuple[int, int]:
        stem = PurePosixPath(name).stem.lower()
        shared = SequenceMatcher(None, _untyped(own.stem.lower()), _untyped(stem)).find_longest_match().size
        precise = (place for place, tag in enumerate(_PRECISIONS) if _tagged([stem], tag))
        return -shared, next(precise, len(_PRECISIONS))

    near = [name for name in with_role(files, role) if PurePosixPath(name).parent in own.parents]
    return sorted(near, key=rank)


def _untyped(stem: str) -> str:
    return re.sub(r"[-_.](b?f16|f32|i?q\d\w*)", "", stem)
