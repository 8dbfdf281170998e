"""Which media an engine takes: what its model has, less what the options and the installation rule out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from snugllm._config.media_options import SOFT_TOKEN_CHOICES
from snugllm._config.model.fields import Fields
from snugllm._config.model_files import read_config
from snugllm._config.options import EngineOptions
from snugllm._step import MediaKind

INSTALL = "pip install 'snugllm[media]'"
MISSING_LIBRARIES = f"Images and audio need more libraries: run {INSTALL}."
MAX_AUDIO_SECONDS = 30  # the longest sound that Gemma 4 was trained on
MAX_TOKENS: dict[MediaKind, int] = {"image": SOFT_TOKEN_CHOICES[-1], "audio": 25 * MAX_AUDIO_SECONDS}

_OLDEST_TRANSFORMERS = (5, 15)
_DEFAULT_SOFT_TOKENS = 280
_SECTIONS: dict[MediaKind, str] = {"image": "vision_config", "audio": "audio_config"}
# The opener, the placeholder and the closer, with the defaults that transformers gives them.
_TOKEN_FIELDS = {
    "image": {"boi_token_id": 255_999, "image_token_id": 258_880, "eoi_token_id": 258_882},
    "audio": {"boa_token_id": 256_000, "audio_token_id": 258_881, "eoa_token_index": 258_883},
}


@dataclass(frozen=True)
class Modality:
    """In a prompt, an image or a sound is an opener, a placeholder for each of its features, and a closer."""

    opener: int
    placeholder: int
    closer: int
    config: Mapping[str, Any]  # its section of config.json
    most: int  # in one prompt
    bidirectional: bool  # in sliding layers, its positions all see one another
    whole: bool  # no chunk may end inside it


@dataclass(frozen=True)
class MediaSpec:
    modalities: Mapping[MediaKind, Modality] = field(default_factory=dict)
    refusals: Mapping[MediaKind, str] = field(default_factory=dict)  # why one that the model has is off
    unified: bool = False  # pixels and samples are projected straight to features, with no tower
    pad_token_id: int = 0
    soft_tokens: int = _DEFAULT_SOFT_TOKENS  # the most for an image, unless its request says otherwise
    extractor: Mapping[str, Any] = field(default_factory=dict)  # the audio feature extractor's settings

    @property
    def whole_kinds(self) -> frozenset[MediaKind]:
        return frozenset(kind for kind, modality in self.modalities.items() if modality.whole)

    def patch_geometry(self) -> tuple[int, int]:
        """The pixels along a patch's side, and the patches along the side of one token's square."""
        config = self.modalities["image"].config
        patch, pooling = config.get("patch_size", 16), config.get("pooling_kernel_size", 3)
        return (patch * pooling, 1) if self.unified else (patch, pooling)

    def without(self, kind: MediaKind, reason: str) -> "MediaSpec":
        others = {other: modality for other, modality in self.modalities.items() if other != kind}
        return replace(self, modalities=others, refusals={**self.refusals, kind: reason})


def read_media_spec(folder: Path, options: EngineOptions) -> MediaSpec:
    counts = vars(options.limit_mm_per_prompt)
    config = read_config(folder)
    model_type = config.text("model_type")
    if model_type == "gemma3n":
        return MediaSpec(refusals=dict.fromkeys(_SECTIONS, "Gemma 3n is served without towers. Use Gemma 4."))
    if model_type not in ("gemma4", "gemma4_unified"):
        return MediaSpec()

    text = config.section("text_config")
    modalities: dict[MediaKind, Modality] = {}
    refusals: dict[MediaKind, str] = {}
    for kind, section in _SECTIONS.items():
        if section not in config:
            continue
        opener, placeholder, closer = (config.count(*token, least=0) for token in _TOKEN_FIELDS[kind].items())
        if options.language_model_only:
            refusals[kind] = "Start it without language_model_only."
        elif not counts[kind]:
            refusals[kind] = "Raise its count in limit_mm_per_prompt."
        elif max(opener, placeholder, closer) >= text.count("vocab_size"):
            refusals[kind] = "Its tokens are not in the vocabulary. Use the original model."
        elif not _has_libraries():
            refusals[kind] = MISSING_LIBRARIES
        else:
            bidirectional = kind == "image" and _has_bidirectional_images(text, model_type)
            whole = bidirectional or options.disable_chunked_mm_input
            modalities[kind] = Modality(
                opener,
                placeholder,
                closer,
                config.section(section).values,
                counts[kind],
                bidirectional,
                whole,
            )
    if not modalities:
        return MediaSpec(refusals=refusals)

    path = folder / "processor_config.json"
    processor = Fields.read(path) if path.exists() else Fields({}, path)
    images = processor.section("image_processor")
    if images.flag("do_normalize"):
        raise images.invalid("do_normalize", "false, as Gemma 4 scales its pixels itself")
    usual_tokens = images.count("max_soft_tokens", _DEFAULT_SOFT_TOKENS)
    if (soft_tokens := options.mm_processor_kwargs.max_soft_tokens or usual_tokens) not in SOFT_TOKEN_CHOICES:
        raise images.invalid("max_soft_tokens", f"one of {SOFT_TOKEN_CHOICES}")
    return MediaSpec(
        modalities,
        refusals,
        unified=model_type == "gemma4_unified",
        pad_token_id=text.count("pad_token_id", 0, least=0),
        soft_tokens=soft_tokens,
        extractor=processor.section("feature_extractor").values,
    )


def _has_bidirectional_images(text: Fields, model_type: str) -> bool:
    default = "vision" if model_type == "gemma4_unified" else None
    return bool(text.values.get("use_bidirectional_attention", default) == "vision")


def _has_libraries() -> bool:
    """Imports nothing, since transformers takes seconds."""
    if not (find_spec("transformers") and find_spec("PIL")):
        return False
    release = re.findall(r"\d+", metadata.version("transformers"))
    return tuple(map(int, release)) >= _OLDEST_TRANSFORMERS
