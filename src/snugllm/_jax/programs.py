"""Functions that run on every device of a mesh, and are compiled side by side before their first call."""

import logging
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

logger = logging.getLogger(__name__)
T = TypeVar("T")

RANKS = "ranks"  # the mesh's one axis
OWN = PartitionSpec(RANKS)  # each rank has an array of its own. From outside, they lie end to end
SAME = PartitionSpec()

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # Tuning each product would take most of the start-up, and merging two copies their weights in every step.
    "gpu": {
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_dot_merger_threshold_mb": 0,
    },
    # These halve the time to compile.
    "cpu": {
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
        "xla_backend_optimization_level": 1,
        "xla_llvm_disable_expensive_passes": True,
    },
}
_precompilation: ContextVar[ThreadPoolExecutor | None] = ContextVar("precompilation", default=None)


@dataclass(frozen=True)
class Definition:
    """Arrays are the function's positional arguments, and whatever is fixed at compilation its keywords."""

    function: Callable[..., Any]
    inputs: tuple[PartitionSpec, ...]
    outputs: PartitionSpec | tuple[PartitionSpec, ...]
    in_place: bool  # the first input is donated, and comes back as the first output

    def on(self, mesh: Mesh, **fixed: Hashable) -> "Program":
        return _shared_program(self, mesh, **fixed)


def program(
    *inputs: PartitionSpec, outputs: PartitionSpec | tuple[PartitionSpec, ...] = SAME, in_place: bool = False
) -> Callable[[Callable[..., Any]], Definition]:
    return lambda function: Definition(function, inputs, outputs, in_place)


class Program:
    """Holds an executable for each set of input shapes."""

    def __init__(self, definition: Definition, mesh: Mesh, **fixed: Hashable) -> None:
        function = wraps(definition.function)(partial(definition.function, **fixed))
        specs = definition.inputs, definition.outputs
        inputs, outputs = jax.tree.map(partial(NamedSharding, mesh), specs)
        self.jitted = jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=specs[0], out_specs=specs[1], check_vma=False),
            in_shardings=inputs,
            out_shardings=outputs,
            donate_argnums=(0,) if definition.in_place else (),
        )
        self._options = _compiler_options(mesh)
        self._variants: dict[Hashable, tuple[Future[jax.stages.Compiled], Any]] = {}

    def __call__(self, *arrays: Any) -> Any:
        key = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arrays))
        threads = _precompilation.get()
        if threads is None:
            return self._variants[key][0].result()(*arrays)
        if key not in self._variants:
            lowered = self.jitted.lower(*shapes_of(arrays))
            self._variants[key] = threads.submit(lowered.compile, self._options), shapes_of(lowered.out_info)
        return self._variants[key][1]


_shared_program = cache(Program)  # by layers that are alike, and by engines


def precompiled(work: Callable[[], T]) -> T:
    """Do the work twice. In the first run, and never else, programs compile, and give only shapes."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        token = _precompilation.set(threads)
        try:
            work()
        finally:
            _precompilation.reset(token)
    return work()


def shapes_of(arrays: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arrays)


def zeros(mesh: Mesh, shape: tuple[int, ...], dtype: str, spec: PartitionSpec = SAME) -> Any:
    return Definition(jnp.zeros, (), spec, in_place=False).on(mesh, shape=shape, dtype=dtype)()


def sum_of_ranks(x: Array) -> Array:
    total: Array = lax.psum(x, RANKS) if lax.axis_size(RANKS) > 1 else x
    return total


def product(formula: str, x: Array, y: Array) -> Array:
    """In float32. Unless told otherwise, accelerators round float32 factors to fewer bits."""
    precision = "highest" if y.dtype == jnp.float32 else None
    return jnp.einsum(formula, x.astype(y.dtype), y, precision=precision, preferred_element_type=jnp.float32)


@cache
def _compiler_options(mesh: Mesh) -> dict[str, Any]:
    """XLA's options come and go between releases, so each is tried first."""
    trial = jax.jit(jnp.negative, in_shardings=NamedSharding(mesh, SAME)).lower(1.0)
    known: dict[str, Any] = {}
    for name, value in _COMPILER_OPTIONS.get(mesh.devices.flat[0].platform, {}).items():
        try:
            trial.compile({name: value})  # type: ignore[dict-item, unused-ignore]
            known[name] = value
        except (RuntimeError, ValueError):
            logger.info("This release of XLA does not take the option %s.", name)
    return known
