"""Which of a model's matrices take adapters, and the room that those need on the device."""

import re
from dataclasses import dataclass

from snugllm._config.model.tensors import Shapes

_TILE = 16  # the kernels take this many of a rank at a time
_NEVER_ADAPTED = re.compile(r"model\.embed_tokens|lm_head|.*\.(altup|experts)\.")


@dataclass(frozen=True)
class LoraLimits:
    """The device has a *place* for each adapter that a step may use, and every place has the same size."""

    places: int
    max_rank: int

    @property
    def rank(self) -> int:
        """Smaller adapters are padded with zeros."""
        return -(-self.max_rank // _TILE) * _TILE

    def bytes_for(self, shapes: Shapes, value_bytes: int) -> int:
        return self.places * self.rank * sum(map(sum, adaptable(shapes).values())) * value_bytes


def is_adaptable(module: str) -> bool:
    return not _NEVER_ADAPTED.match(module)


def adaptable(shapes: Shapes) -> Shapes:
    """The outputs and inputs of each matrix that takes adapters, by its module."""
    return {
        n.removesuffix(".weight"): shape for n, shape in shapes.items() if len(shape) == 2 and is_adaptable(n)
    }
