"""The memory that a GPU offers, and how an engine spends it."""

from dataclasses import dataclass

from snugllm._kv_cache.capacity import format_bytes

MARGIN_BYTES = 48 * 2**20  # for what the allocator rounds up or cannot reuse


@dataclass(frozen=True)
class GpuMemory:
    total: int
    free: int  # before this engine's CUDA context
    host_available: int  # what may be pinned for this GPU
    unified: bool = False  # the GPU has no memory of its own, and uses the host's


@dataclass(frozen=True)
class Budget:
    """One GPU's bytes. The KV cache gets what the rest leave."""

    usable: int
    weights: int
    towers: int
    drafter: int
    cuda: int  # the context and the kernels: all that lies outside torch's allocator
    buffers: int  # the graphs' memory, the sampler's state and the slab tables
    activations: int  # of the heaviest step
    in_host: int  # the offloaded weights, which are not on the GPU
    adapters: int = 0

    @property
    def all_weights(self) -> int:
        return self.weights + self.towers + self.drafter + self.adapters

    @property
    def fixed_cost(self) -> int:
        return self.cuda + self.buffers + self.activations

    @property
    def cache(self) -> int:
        return self.usable - self.all_weights - self.fixed_cost

    def describe(self) -> str:
        sizes = {"weights": self.weights, "towers": self.towers, "drafter": self.drafter}
        sizes |= {"adapters": self.adapters, "CUDA": self.cuda}
        sizes |= {"graphs and buffers": self.buffers, "activations": self.activations}
        return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size)
