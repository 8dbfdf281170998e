"""Matches a checkpoint's headers to the model: which tensors hold each matrix, and in what scheme."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from snugllm._config.model.schemes import Scheme
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.tensors import TOKEN_ORDERING, needed_tensors, spare_tensors
from snugllm._errors import ConfigError
from snugllm._weights.files import Entry
from snugllm._weights.storage import FLOATS, Part, Shape, stored_parts, unused

_MULTIMODAL_TEXT = "model.language_model."
_TOWERS = tuple(
    f"model.{name}."
    for name in ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")
)
# Exporters' spellings, and ours.
_RENAMES = [
    (re.compile(theirs), ours)
    for theirs, ours in (
        (r"^model\.language_model\.", "model."),
        (r"\.moe\.experts\.", ".experts."),
        (r"(\.experts\.\w+?_proj)_(weight|input)", r"\1.\2"),
        (r"(\.experts\.\w+?_proj)(_\w+)?$", r"\1.weight\2"),
        (r"\.weight_scale_inv$", ".weight_scale"),  # a factor, in spite of its name
        (r"\.self_attn\.([kv])_proj\.[kv]_scale$", r".self_attn.\1_scale"),
        (r"\.embedding_quantized$", ".weight"),
        (r"\.embedding_scale$", ".weight_scale"),
        (r"\.weight\.((nested_)?(absmax|quant_map))$", r".\1"),
        (r"\.weight\.quant_state\.bitsandbytes__(nf4|fp4)$", r".\1_state"),
        (r"\.(input|output)_activation_scale$", r".\1_scale"),
    )
]
# Where outputs are not rounded, this is an older name of the cache's scale.
_OUTPUT_AS_CACHE_SCALE = re.compile(r"(\.self_attn\.[kv])_proj\.output_scale$")


class Piece(NamedTuple):
    """A module of the checkpoint that holds a matrix of the model, or one expert's share of it."""

    module: str
    shape: Shape
    scheme: Scheme | None


class Contents:
    """Holds exactly what the model needs, or raises a ConfigError that names what is wrong."""

    def __init__(self, spec: ModelSpec, entries: Mapping[str, Entry]) -> None:
        self._multimodal = any(name.startswith(_MULTIMODAL_TEXT) for name in entries)
        self._quantization = None if not spec.quantization or spec.quantization.at_load else spec.quantization
        self._entries = entries
        self._found: dict[str, str] = {}  # the checkpoint's own name for each of ours
        self._unexpected: list[str] = []
        for name in entries:
            if self._multimodal and name.startswith(_TOWERS):
                continue
            ours = our_name(name)
            if not spec.rounds_activations:
                ours = _OUTPUT_AS_CACHE_SCALE.sub(r"\1_scale", ours)
            if self._found.setdefault(ours, name) != name:
                self._unexpected.append(name)
        self._modules: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        for ours, theirs in self._found.items():
            module, _, part = ours.rpartition(".")
            self._modules[module][part] = entries[theirs]

        self._expected: dict[str, Part] = {}
        self.pieces: dict[str, list[Piece]] = {}  # by matrix: itself, or its experts' modules in order
        for name, shape in needed_tensors(spec).items():
            if len(shape) > 1:
                self._expect_matrix(name.removesuffix(".weight"), shape)
            else:
                self._expected[name] = Part(("I64", "I32") if name == TOKEN_ORDERING else FLOATS, (shape,))
        self._expect_spares(spec)
        self._check()
        self.stored_names = {
            ours: theirs for ours, theirs in self._found.items() if self._expected[ours].used
        }
        # GPTQ's additions, which only their data can show to be harmless.
        biases = (f"{piece.module}.bias" for pieces in self.pieces.values() for piece in pieces)
        self.added_biases = [
            self._found[n] for n in biases if n in self._found and n not in self.stored_names
        ]

    def _expect_matrix(self, matrix: str, shape: Shape) -> None:
        modules = {matrix: shape}
        parent, _, name = matrix.rpartition(".")
        if len(shape) == 3 and f"{parent}.0.down_proj" in self._modules:
            names = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            share = shape[1] // len(names), shape[2]
            modules = {f"{parent}.{expert}.{own}": share for expert in range(shape[0]) for own in names}
        self.pieces[matrix] = [Piece(*module, self._scheme_of(*module)) for module in modules.items()]
        for piece in self.pieces[matrix]:
            self._expected |= _parts(piece)

    def _expect_spares(self, spec: ModelSpec) -> None:
        spares: dict[str, Part] = {}
        for name, shape in spare_tensors(spec).items():
            module = name.removesuffix(".weight")
            if len(shape) > 1:
                spares |= _parts(Piece(module, shape, self._scheme_of(module, shape)))
            else:
                spares[name] = Part(FLOATS, (shape,))
        self._expected |= {name: unused(part.dtypes, *part.shapes) for name, part in spares.items()}

        for index, layer in enumerate(spec.layers if self._quantization else ()):
            for side, heads in ("q", layer.q_heads), ("k", layer.kv_heads), ("v", layer.kv_heads):
                name, shapes = f"model.layers.{index}.self_attn.{side}", ((), (heads,))
                used = side != "q" and layer.kv_source is None
                self._expected[f"{name}_scale"] = Part(FLOATS, shapes, required=False, used=used)
                self._expected[f"{name}_zero_point"] = unused(("F8_E4M3", *FLOATS), *shapes)
                self._expected[f"{name}_cache_scale"] = unused(FLOATS, *shapes)  # for a phone's int8 cache

    def _scheme_of(self, module: str, shape: Shape) -> Scheme | None:
        """The tensors decide, since configs list modules under other names than their checkpoints use."""
        found = self._modules.get(module, {})
        # bitsandbytes may label its bytes as floats.
        is_plain = "weight" in found and found["weight"].dtype in FLOATS and "absmax" not in found
        if not self._quantization or is_plain:
            return None
        schemes = self._quantization.schemes
        if (len(schemes) > 1 or not found) and (declared := self._quantization.scheme_for(module)):
            schemes = [declared, *schemes]
        elif not found:
            return None
        # Where a group does not divide a row, exporters either leave the last one short or use a smaller one.
        schemes += [replace(s, block=(1, math.gcd(s.block[1], shape[-1]))) for s in schemes if s.block[1]]
        if scales := found.get("weight_scale"):  # a mobile config does not give its tables' groups
            group = shape[-1] // max(scales.shape[-1:] or (1,))
            schemes += [replace(s, block=(1, group)) for s in schemes if s.storage == "gemma"]
        fitting = (scheme for scheme in schemes if fits(stored_parts(scheme, shape), found))
        scheme = next(fitting, schemes[0] if schemes else None)
        if scheme and found and not scheme.fits(shape[-1]):
            raise ConfigError(
                f"{self._their_name(module)} is quantized, but its rows of {shape[-1]} do not fill whole "
                "32-bit words. Use an export that leaves it unquantized."
            )
        return scheme

    def _check(self) -> None:
        known = [
            (theirs, self._entries[theirs], self._expected[ours])
            for ours, theirs in self._found.items()
            if ours in self._expected
        ]
        unexpected = [theirs for ours, theirs in self._found.items() if ours not in self._expected]
        faults = {
            "lacks": [
                self._their_name(name)
                for name, part in self._expected.items()
                if part.required and name not in self._found
            ],
            "has the unexpected tensor": [repr(name) for name in unexpected + self._unexpected],
            "has the misshapen tensor": [
                f"{name}, {list(entry.shape)} in place of {list(part.shapes[0])}"
                for name, entry, part in known
                if not part.has_shape(entry.shape)
            ],
            "has the mistyped tensor": [
                f"{name}, {entry.dtype} in place of {part.dtypes[0]}"
                for name, entry, part in known
                if entry.dtype not in part.dtypes
            ],
        }
        found = [
            f"{fault} {names[0]}" + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
            for fault, names in faults.items()
            if names
        ]
        if found:
            raise ConfigError(
                f"The checkpoint {' and '.join(found)}. "
                "Use the original weights that go with its config.json."
            )

    def _their_name(self, name: str) -> str:
        return re.sub(r"^model\.", _MULTIMODAL_TEXT, name) if self._multimodal else name


def our_name(name: str) -> str:
    for theirs, ours in _RENAMES:
        name = theirs.sub(ours, name)
    return name


def _parts(piece: Piece) -> dict[str, Part]:
    if piece.scheme is None:
        return {f"{piece.module}.weight": Part(FLOATS, (piece.shape,))}
    parts = stored_parts(piece.scheme, piece.shape)
    # Many exports give a bias of zeros to each matrix that has none.
    if piece.scheme.storage in ("gptq", "gptq_v2"):
        parts["bias"] = unused(FLOATS, piece.shape[:-1])
    return {f"{piece.module}.{name}": part for name, part in parts.items()}


def fits(parts: Mapping[str, Part], found: Mapping[str, Entry]) -> bool:
    return all(
        found[name].dtype in part.dtypes and part.has_shape(found[name].shape)
        if name in found
        else not part.required
        for name, part in parts.items()
    )
