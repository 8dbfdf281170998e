"""Turns pixels and sound into features that stand in for embeddings. The modules are transformers' own."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugllm._config.media import MediaSpec
from snugllm._errors import ConfigError
from snugllm._ops.host_memory import empty_in_host
from snugllm._ops.transfer import upload
from snugllm._step import Adapter, MediaKind, TowerInputs, Update
from snugllm._weights.adapted_linear import factors_of
from snugllm._weights.files import Entry
from snugllm._weights.mobile_towers import MobileModules
from snugllm._weights.sources import open_towers, tower_entries
from snugllm._weights.storage import FLOATS, Shape

logger = logging.getLogger(__name__)

_MODULES = {
    "image": ("vision_tower", "vision_embedder", "embed_vision"),
    "audio": ("audio_tower", "embed_audio"),
}
# The unified model's published names, and those of its modules.
_UNIFIED_RENAMES = {
    r"^vision_embedder\.": "embed_vision.",
    r"^embed_vision\.(?=embedding_projection)": "embed_vision.multimodal_embedder.",
}
# cuDNN is left out, since it builds a plan for every new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MLP_PATCHES = 2560  # a usual image's. The largest's inner activations would take 260 MB at once
_DUMMY_STD = 0.02


class Towers:
    def __init__(
        self,
        spec: MediaSpec,
        hidden_size: int,
        weights: Path | None,
        device: torch.device,
        dtype: torch.dtype,
        seed: int = 0,
        streamed: bool = False,
        in_host: bool = False,
    ) -> None:
        self._spec, self._device, self._dtype = spec, device, dtype
        self._modules = build_modules(spec, hidden_size)
        self._linear_layers = linear_layers(self._modules)  # before any is wrapped, which changes its name
        shapes = {name: tuple(tensor.shape) for name, tensor in self._modules.state_dict().items()}

        def placed(name: str, tensor: Tensor) -> Tensor:
            if in_host and tensor.ndim > 1:
                return empty_in_host(tensor.shape, self._dtype_of(name), device).copy_(tensor)
            return tensor.to(device, self._dtype_of(name), copy=True)

        generator = torch.Generator(device).manual_seed(seed)
        dummies = ((name, _dummy(name, shape, generator)) for name, shape in shapes.items())
        tensors = self._read(shapes, weights, streamed) if weights else dummies
        # Assigning leaves the rope's frequencies, which no checkpoint holds, in float32.
        self._modules.load_state_dict({name: placed(name, tensor) for name, tensor in tensors}, assign=True)
        self._modules.to(device)
        for module in self._linear_layers.values() if in_host else ():
            module.forward = partial(_fetch_and_multiply, module.weight, module.bias)  # type: ignore[method-assign]
        tower: Any = getattr(self._modules, "vision_tower", None)
        for layer in tower.encoder.layers if tower else ():
            layer.mlp = _InPieces(layer.mlp)
        if tower:  # the tower would hold float32 pixels to its end
            tower.patch_embedder.register_forward_pre_hook(
                lambda _, inputs: (_shades(inputs[0]), *inputs[1:])
            )
        if tower and dtype is torch.float16 and not tower.config.standardize:
            tower.pooler.root_hidden_size = 1.0  # this gain can overflow, and the next norm undoes it anyway
        torch.cuda.empty_cache()  # or what is allocated next would trap loading's temporaries

    def _read(
        self, shapes: Mapping[str, Shape], weights: Path, streamed: bool
    ) -> Iterator[tuple[str, Tensor]]:
        entries = tower_entries(weights)
        own = {
            name: entry
            for kind in self._spec.modalities
            for name, entry in _entries_of(kind, entries).items()
        }
        mobile, files = MobileModules(own), open_towers(weights, own, streamed)
        quantized = {name for name in shapes if f"model.{name}" in mobile.weight_names()}
        plain = {name: shape for name, shape in shapes.items() if name not in quantized}
        for name, stored in stored_names(self._spec, plain, mobile.plain_entries()).items():
            yield name, files.read(stored).reshape(shapes[name])
        for name in quantized:
            linear = self._modules.get_submodule(name.removesuffix(".weight"))
            yield name, mobile.unpack(f"model.{name}", linear, files, self._device)

    def _dtype_of(self, name: str) -> torch.dtype:
        """The vision tower's means, and the results of the 12B's first projection, can overflow float16."""
        wide = (
            name.startswith("embed_vision.") if self._spec.unified else name.startswith("vision_tower.std_")
        )
        return torch.float32 if wide and self._dtype is torch.float16 else self._dtype

    def __call__(self, kind: MediaKind, inputs: TowerInputs, adapter: Adapter | None = None) -> Tensor:
        """[tokens, hidden]. An adapter's few factors for the towers come from the host each time."""
        batch = [upload(np.require(array, requirements=("C", "W")), self._device)[None] for array in inputs]
        with sdpa_kernel(_ATTENTION), ExitStack() as hooks:
            for name, layer in self._linear_layers.items():
                if adapter and (update := adapter.updates.get(name)):
                    hooks.enter_context(layer.register_forward_hook(partial(_add_update, update)))
            features: Tensor = self._see(*batch) if kind == "image" else self._hear(*batch)
        return features.to(self._dtype)

    def blank(self, kind: MediaKind, tokens: int) -> TowerInputs:
        """An input that gives this many features."""
        if kind == "audio":
            if self._spec.unified:
                shape = tokens, self._spec.extractor.get("audio_samples_per_token", 640)
            else:
                shape = 4 * tokens, self._spec.extractor.get("feature_size", 128)
            return np.zeros(shape, np.float32), np.ones(shape[0], np.bool_)
        patch, side = self._spec.patch_geometry()
        places = np.indices((side, side * tokens))[::-1].reshape(2, -1).T
        return np.zeros((len(places), 3 * patch**2), np.uint8), places

    def _see(self, pixels: Tensor, places: Tensor) -> Any:
        if self._spec.unified:
            return self._modules["embed_vision"](_shades(pixels), places, return_dict=True).pooler_output[0]
        return self._modules["embed_vision"](self._modules["vision_tower"](pixels, places).last_hidden_state)

    def _hear(self, frames: Tensor, mask: Tensor) -> Any:
        frames = frames.to(self._dtype)
        if self._spec.unified:
            return self._modules["embed_audio"](frames[0])
        heard = self._modules["audio_tower"](frames, mask)
        return self._modules["embed_audio"](heard.last_hidden_state[heard.attention_mask])


class _InPieces(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.mlp(piece) for piece in torch.split(x, _MLP_PATCHES, dim=1)], dim=1)


def _shades(pixels: Tensor) -> Tensor:
    return pixels.float() / 255


def _fetch_and_multiply(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """A product reads its weights many times over, so those in the host are first copied to the device."""
    return nn.functional.linear(x, weight.clone(), bias)


def _add_update(update: Update, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    a, b = factors_of(update, output.device)
    return output.add_(inputs[0].float() @ a.T @ b.T)


def linear_layers(modules: nn.Module) -> dict[str, nn.Linear]:
    """By the names that adapters give them."""
    return {
        name: layer for name, layer in modules.named_modules(prefix="model") if isinstance(layer, nn.Linear)
    }


def build_modules(spec: MediaSpec, hidden_size: int) -> nn.ModuleDict:
    """Their weights are never written, so they take no memory."""
    from transformers.initialization import no_init_weights
    from transformers.models.gemma4 import modeling_gemma4 as towers
    from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

    text: Any = SimpleNamespace(hidden_size=hidden_size)
    modules = nn.ModuleDict()
    with no_init_weights():
        for kind, modality in spec.modalities.items():
            config: Any
            # transformers must choose: its audio tower needs SDPA in some releases and lacks it in others.
            fields = {**modality.config, "attn_implementation": None}
            if kind == "image" and spec.unified:
                config = unified.Gemma4UnifiedVisionConfig(**fields)
                modules["embed_vision"] = unified.Gemma4UnifiedVisionEmbedder(config, text)
            elif kind == "image":
                config = towers.Gemma4VisionConfig(**fields)
                modules["vision_tower"] = towers.Gemma4VisionModel(config)
                modules["embed_vision"] = towers.Gemma4MultimodalEmbedder(config, text)
            elif spec.unified:
                config = unified.Gemma4UnifiedAudioConfig(**fields)
                modules["embed_audio"] = unified.Gemma4UnifiedMultimodalEmbedder(config, text)
            else:
                config = towers.Gemma4AudioConfig(**fields)
                modules["audio_tower"] = towers.Gemma4AudioModel(config)
                modules["embed_audio"] = towers.Gemma4MultimodalEmbedder(config, text)
    return modules.eval().requires_grad_(False)


def without_absent_towers(spec: MediaSpec, weights: Path) -> MediaSpec:
    """Some exports keep a tower in their config, and drop or quantize its weights. They still serve text."""
    entries = tower_entries(weights)
    for kind in spec.modalities:
        own = MobileModules(_entries_of(kind, entries)).plain_entries().values()
        if not own or any(entry.dtype not in FLOATS for entry in own):
            fault = "quantizes" if own else "lacks"
            spec = spec.without(kind, f"The checkpoint {fault} those weights. Use one that has them plain.")
            logger.warning("Serving without %s input. %s", kind, spec.refusals[kind])
    return spec


def stored_names(
    spec: MediaSpec, shapes: Mapping[str, tuple[int, ...]], entries: Mapping[str, Entry]
) -> dict[str, str]:
    """The checkpoint's name for each of the modules' tensors."""
    stored = {}
    for kind in spec.modalities:
        for theirs in _entries_of(kind, entries):
            name = theirs.removeprefix("model.")
            for pattern, replacement in _UNIFIED_RENAMES.items() if spec.unified else ():
                name = re.sub(pattern, replacement, name)
            stored[name] = theirs
    faults = [f"lacks model.{name}" for name in shapes if name not in stored]
    for name, theirs in stored.items():
        if name not in shapes:
            faults.append(f"has the unexpected tensor {theirs!r}")
        elif (entries[theirs].shape or (1,)) != (shapes[name] or (1,)):
            faults.append(f"has {theirs} as {list(entries[theirs].shape)} in place of {list(shapes[name])}")
    if faults:
        raise ConfigError(
            f"The checkpoint {faults[0]}. Use the original weights, or set language_model_only."
        )
    return stored


def _entries_of(kind: MediaKind, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    prefixes = tuple(f"model.{module}." for module in _MODULES[kind])
    return {name: entry for name, entry in entries.items() if name.startswith(prefixes)}


def _dummy(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    tensor = torch.empty(shape, device=generator.device)
    if len(shape) > 1:
        return tensor.normal_(std=_DUMMY_STD, generator=generator)
    return tensor.fill_({"min": -torch.inf, "max": torch.inf, "bias": 0}.get(re.split("[._]", name)[-1], 1))
