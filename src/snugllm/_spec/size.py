"""How large a model's weights are, from its spec alone."""

import math

from snugllm._spec.model import ModelSpec
from snugllm._spec.tensors import needed_tensors


def parameter_count(spec: ModelSpec) -> int:
    """The values that the engine loads: no towers, no unused K/V tensors, and a tied head once."""
    return sum(map(math.prod, needed_tensors(spec).values()))
