"""How a checkpoint's weights are quantized, whichever library wrote it."""

import re
from dataclasses import dataclass
from typing import Literal

from snugllm._config.gguf.tensor_types import TensorType

Method = Literal[
    "compressed-tensors", "modelopt", "awq", "gptq", "auto-round", "fp8", "gemma", "gguf", "bitsandbytes"
]
Storage = Literal[
    "packed-int", "int8", "fp8", "nvfp4", "modelopt-nvfp4", "awq", "gptq", "gptq_v2", "gemma", "gguf",
    "nf4", "fp4", "llm-int8",
]  # fmt: skip
BITSANDBYTES: tuple[Storage, ...] = ("nf4", "fp4", "llm-int8")

PER_TENSOR, PER_ROW = (0, 0), (1, 0)
NVFP4_GROUP = 16
# Configs name a module as the model class did that was loaded for quantizing.
_TEXT_PREFIXES = ("model.", "model.language_model.", "language_model.model.")


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantized."""

    storage: Storage  # which tensors hold it
    bits: int
    block: tuple[int, int]  # the rows and columns that share a scale; 0 stands for all of them
    symmetric: bool = True
    reordered: bool = False  # groups are not runs of columns (activation order)
    rounds_activations: bool = False  # to 8 bits, with the checkpoint's scales for inputs and outputs
    gguf_type: TensorType | None = None
    eight_bit_inputs: bool = False  # it was made for activations in the weights' own 8-bit code (W8A8)

    @property
    def code(self) -> Literal["uint2", "uint4", "uint8", "e2m1", "e4m3", "nf4", "fp4"]:
        if self.storage == "nf4" or self.storage == "fp4":
            return self.storage
        if self.storage in ("fp8", "nvfp4", "modelopt-nvfp4"):
            return "e2m1" if self.bits == 4 else "e4m3"
        return "uint2" if self.bits < 4 else "uint4" if self.bits < 8 else "uint8"  # any more are high bits

    def group(self, columns: int) -> int:
        """The columns that share a scale once loaded, or 0 where a factor for each row is enough."""
        return self.block[1] or (0 if self.symmetric else columns)

    def fits(self, columns: int) -> bool:
        """Whether a row fills whole words."""
        return columns * (self.bits if self.bits in (2, 4, 8) and not self.gguf_type else 1) % 32 == 0

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """How many blocks there are each way. The last ones may be short."""
        return -(-rows // (self.block[0] or rows)), -(-columns // (self.block[1] or columns))


@dataclass(frozen=True)
class Rule:
    """Gives the modules whose names match a scheme, or with None leaves them plain."""

    pattern: re.Pattern[str]
    scheme: Scheme | None


@dataclass(frozen=True)
class Quantization:
    """What a config says. Where there is a checkpoint, its tensors decide which matrices are quantized."""

    method: Method
    rules: tuple[Rule, ...]  # the first that matches wins
    at_load: bool = False  # the checkpoint itself is plain
    fp8_cache: bool = False  # it was calibrated for an FP8 KV cache

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    def scheme_for(self, module: str) -> Scheme | None:
        """The scheme of a module such as "model.layers.0.mlp.up_proj"."""
        names = [module]
        if stack := re.fullmatch(r"(.*\.experts)\.(?:gate_)?(up_proj|down_proj)", module):
            names += [stack[1], f"{stack[1]}.0.{stack[2]}"]  # most libraries take the experts one by one
        names = [re.sub(r"^model\.", prefix, name) for name in names for prefix in _TEXT_PREFIXES]
        return next((rule.scheme for rule in self.rules if any(map(rule.pattern.match, names))), None)
