"""Which weights live in the host's memory, from where the GPU reads them over its link."""

import re
from dataclasses import dataclass
from typing import Literal

from snugllm._config.model.spec import ModelSpec

# What a module is to offloading. A "table" is read a row for each token; a "dense" matrix, whole every step.
Kind = Literal["table", "experts", "dense", "other"]

_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(self_attn|mlp|experts)\.\w+_proj")


@dataclass(frozen=True)
class Offload:
    """In the order of what they cost in speed, which is the order in which they leave the GPU."""

    tables: bool = False
    towers: bool = False
    expert_layers: int = 0  # the first layers. The host holds all their experts
    expert_slots: int = 0  # and the GPU this many of each layer's: the most used
    dense_layers: int = 0  # the first layers' attention and MLP

    def holds(self, spec: ModelSpec, module: str) -> bool:
        kind, layer = classify(spec, module)
        counts = {"table": self.tables, "experts": self.expert_layers, "dense": self.dense_layers, "other": 0}
        return layer < counts[kind]


NO_OFFLOAD = Offload()


def classify(spec: ModelSpec, module: str) -> tuple[Kind, int]:
    """A module's kind, and its layer or 0. An embedding that is also the head is no table."""
    if module == "model.embed_tokens_per_layer" or (module == "model.embed_tokens" and not spec.tied_head):
        return "table", 0
    if found := _IN_A_LAYER.fullmatch(module):
        return "experts" if found[2] == "experts" else "dense", int(found[1])
    return "other", 0
