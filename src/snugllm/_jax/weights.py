"""Hands a checkpoint's tensors to JAX, or makes dummy ones on the devices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from snugllm._config.model.schemes import Scheme
from snugllm._config.model.size import declared_scheme
from snugllm._config.model.split import Share
from snugllm._errors import ConfigError
from snugllm._jax.programs import OWN, RANKS, SAME, precompiled, program
from snugllm._ops.packed import Matrix, PackedMatrix
from snugllm._runner.protocol import RunnerSetup
from snugllm._weights.loader import Weights
from snugllm._weights.sources import open_checkpoint

Tensors = dict[str, Any]  # arrays and `Packed` matrices, by the checkpoint's names less ".weight"

_MIDPOINT = 8
_CODE_PLACES = np.array([4 * (j // 2) + 16 * (j % 2) for j in range(8)], np.int32)
_DUMMY_SPREAD = 0.02


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A `PackedMatrix` of 4-bit integers. A factor for each row is a scale whose group is the whole row."""

    words: Array
    scales: Array
    zeros: Array | None
    group: int = field(metadata={"static": True})


def unpacked(matrix: Array | Packed, dtype: DTypeLike) -> Array:
    if not isinstance(matrix, Packed):
        return matrix
    codes = (matrix.words[..., None] >> _CODE_PLACES & 15).reshape(*matrix.words.shape[:-1], -1)

    def by_column(by_group: Array) -> Array:
        return jnp.repeat(by_group.astype(jnp.float32), matrix.group, axis=-1)[..., : codes.shape[-1]]

    zeros = _MIDPOINT if matrix.zeros is None else by_column(matrix.zeros)
    return ((codes.astype(jnp.float32) - zeros) * by_column(matrix.scales)).astype(dtype)


def load_tensors(setup: RunnerSetup, mesh: Mesh) -> Tensors:
    """Each rank's share goes to its device one tensor at a time, so the host never holds the model."""
    spec = setup.whole_spec or setup.spec
    shares = [Share(spec, mesh.size, rank) for rank in range(mesh.size)]
    shapes = {name.removesuffix(".weight"): (name, shape) for name, shape in shares[0].shapes.items()}
    if setup.weights is None:

        def dummy(index: int, module: str) -> Any:
            name, shape = shapes[module]
            seed = np.array([(setup.seed * len(shapes) + index) % 2**32, name in shares[0].cuts], np.uint32)
            if len(shape) == 1:  # a small k_norm keeps the softmax from saturating
                value = 0.1 if module.endswith("k_norm") else 1.0
                return on_each_rank(mesh, [np.full(shape, value, jnp.dtype(setup.dtype))] * mesh.size)
            scheme = declared_scheme(spec, module, shape)
            return _dummy_matrix.on(mesh, shape=shape, dtype=setup.dtype, scheme=scheme)(seed)

        return precompiled(lambda: {module: dummy(index, module) for index, module in enumerate(shapes)})

    cpu, dtype = torch.device("cpu"), getattr(torch, setup.dtype)
    readers = [
        Weights(open_checkpoint(setup.weights, spec, setup.streamed, share.cuts), share.shapes, cpu, dtype)
        for share in shares
    ]
    tensors = {}
    for module, (name, shape) in shapes.items():
        own = [_to_numpy(module, r.matrix(module) if len(shape) > 1 else r.read(name)) for r in readers]
        tensors[module] = jax.tree.map(lambda *parts: on_each_rank(mesh, parts), *own)
    return tensors


def on_each_rank(mesh: Mesh, parts: Sequence[Any]) -> Array:
    placed = [jax.device_put(part, device) for part, device in zip(parts, mesh.devices.flat, strict=True)]
    shape = len(parts) * len(parts[0]), *parts[0].shape[1:]
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, OWN), placed)


def _to_numpy(module: str, matrix: Matrix) -> Any:
    if not isinstance(matrix, PackedMatrix):
        plain = matrix.contiguous()
        narrow = plain.dtype is torch.bfloat16  # numpy has no such type of its own
        return plain.view(torch.int16).numpy().view(jnp.bfloat16) if narrow else plain.numpy()
    scales = matrix.scales if matrix.row_scales is None else matrix.row_scales[..., None]
    if matrix.code != "uint4" or matrix.column_order is not None or scales is None:
        raise ConfigError(
            f"{module} is not w4a16 with its columns in order, as the jax runtime needs. "
            "Set runtime to torch."
        )
    convert = partial(_to_numpy, module)
    zeros = None if matrix.zeros is None else convert(matrix.zeros)
    return Packed(convert(matrix.words), convert(scales), zeros, matrix.group or matrix.shape[-1])


@program(SAME, outputs=OWN)
def _dummy_matrix(seed: Array, *, shape: tuple[int, ...], dtype: str, scheme: Scheme | None) -> Any:
    """A hash of each place, which needs no temporaries. `seed[1]` is 1 where the ranks' parts differ."""
    rows, columns = shape[:-1], shape[-1]
    stored = (*rows, columns // 8) if scheme else shape
    bits = seed[0] + (seed[1] * lax.axis_index(RANKS).astype(jnp.uint32) << 20)
    for axis in range(len(stored)):
        bits = bits * np.uint32(0x9E3779B1) + lax.broadcasted_iota(jnp.uint32, stored, axis)
        for factor in 0x85EBCA6B, 0xC2B2AE35:
            bits = (bits ^ bits >> 15) * np.uint32(factor)
    if scheme is None:
        return ((bits.astype(jnp.float32) * 2**-32 - 0.5) * (_DUMMY_SPREAD * 12**0.5)).astype(dtype)
    group = scheme.group(columns) or columns
    scales = jnp.full((*rows, -(-columns // group)), _DUMMY_SPREAD / 21**0.5, dtype)
    zeros = None if scheme.symmetric else jnp.full(scales.shape, _MIDPOINT, jnp.uint8)
    odd_codes = bits | 0x11111111  # 1 to 15, whose mean is the midpoint and whose variance is 21
    return Packed(lax.bitcast_convert_type(odd_codes, jnp.int32), scales, zeros, group)
