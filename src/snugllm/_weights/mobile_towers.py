"""The quantized towers of Google's mobile checkpoints. They are unpacked, and round their activations."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from snugllm._config.model.schemes import PER_ROW, Scheme
from snugllm._errors import ConfigError
from snugllm._ops.reference import ReferenceOps
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.contents import fits, our_name
from snugllm._weights.files import Entry, Files
from snugllm._weights.storage import Shape, normalize, stored_parts

_SCHEMES = [
    Scheme(storage, bits, PER_ROW, rounds_activations=True)
    for storage in ("gemma", "packed-int")
    for bits in (2, 4, 8)
]


class MobileModules:
    """The quantized modules among a checkpoint's entries, which are those with a scale for their outputs."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        located = {name: (name.rpartition(".")[0], our_name(name).rpartition(".")[2]) for name in entries}
        self._parts: dict[str, dict[str, str]] = {
            m: {} for m, part in located.values() if part == "output_scale"
        }
        for name, (module, part) in located.items():
            if module in self._parts and part != "bias":
                self._parts[module][part] = name

    def plain_entries(self) -> dict[str, Entry]:
        """All the others."""
        own = {name for parts in self._parts.values() for name in parts.values()}
        return {name: entry for name, entry in self._entries.items() if name not in own}

    def weight_names(self) -> set[str]:
        return {f"{module}.weight" for module in self._parts}

    def unpack(self, name: str, linear: nn.Module, files: Files, device: torch.device) -> Tensor:
        """The float32 weight of this name. Its module is also made to round."""
        module, shape = name.removesuffix(".weight"), tuple(linear.get_parameter("weight").shape)
        parts = {part: files.read(stored).to(device) for part, stored in self._parts[module].items()}
        matrix = normalize(module, self._scheme_of(module, shape), shape, parts, torch.float32)
        ops, output_step = ReferenceOps(), parts["output_scale"].float().view(1).clone()
        input_step = parts.get("input_scale", 0 * output_step).float().view(1).clone()
        linear.register_forward_pre_hook(lambda _, inputs: ops.round_to_steps(inputs[0], input_step))
        linear.register_forward_hook(lambda _, inputs, output: ops.round_to_steps(output, output_step))
        return dequantize(matrix, torch.float32)

    def _scheme_of(self, module: str, shape: Shape) -> Scheme:
        found = {part: self._entries[name] for part, name in self._parts[module].items()}
        for scheme in _SCHEMES:
            if scheme.fits(shape[-1]) and fits(stored_parts(scheme, shape), found):
                return scheme
        raise ConfigError(
            f"The checkpoint's {module} is quantized in an unknown way. Set language_model_only."
        )
