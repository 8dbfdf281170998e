"""How large a model's weights are, from its spec alone."""

import math

from snugllm._config.model.schemes import Scheme
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.tensors import Shapes, needed_tensors


def parameter_count(spec: ModelSpec) -> int:
    """The values that the engine loads: no towers, no unused K/V tensors, and a tied head once."""
    return sum(map(math.prod, needed_tensors(spec).values()))


def weight_bytes(spec: ModelSpec, value_bytes: int, shapes: Shapes | None = None) -> int:
    """The memory that those values take, or a rank's `shapes` of them. A plain one takes `value_bytes`."""
    total = 0
    for name, shape in (shapes or needed_tensors(spec)).items():
        if scheme := declared_scheme(spec, name.removesuffix(".weight"), shape):
            total += math.prod(shape[:-1]) * _row_bytes(scheme, shape[-1], value_bytes)
        else:
            total += math.prod(shape) * value_bytes
    return total


def declared_scheme(spec: ModelSpec, module: str, shape: tuple[int, ...]) -> Scheme | None:
    """The scheme that the config gives a matrix. Rows that would not fill whole words stay plain."""
    scheme = spec.quantization.scheme_for(module) if spec.quantization and len(shape) > 1 else None
    return scheme if scheme and scheme.fits(shape[-1]) else None


def _row_bytes(scheme: Scheme, columns: int, value_bytes: int) -> int:
    """Codes, the scale and zero of each group, and a float32 factor where the row has one."""
    if scheme.gguf_type:
        return columns * scheme.gguf_type.loaded_bytes // scheme.gguf_type.weights
    codes, group = columns * scheme.bits // 8, scheme.group(columns)
    if not group:
        return codes + 4
    groups = -(-columns // group)
    if scheme.code == "e2m1":
        return codes + groups + 4
    return codes + groups * (value_bytes + (not scheme.symmetric))
