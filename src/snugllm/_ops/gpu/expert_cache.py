"""Runs experts that live in host memory. The GPU keeps each layer's most used ones, in *slots*.

All is decided on the device, so it works inside a CUDA graph. An expert crosses the link at most once a pass.

    few rows:   host --missing--> slots, and the products read the slots
    more rows:  host --missing--> staging <--held-- slots, and the products read the staging buffer
    a prompt:   the same, but the missing ones come ahead of time: see `expert_prefetch.py`

One staging buffer serves all layers. From it, experts that have become popular go on to the slots.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.expert_buffer import ExpertBuffer, ExpertLayout
from snugllm._ops.gpu.expert_prefetch import ExpertPrefetch
from snugllm._ops.gpu.info import GpuInfo, cdiv, padded
from snugllm._ops.gpu.launch import await_inputs, current_precompilation, launch
from snugllm._ops.gpu.routing import Routes
from snugllm._ops.interface import Experts

_MEMORY_TOKENS = 32  # an expert's popularity is its share of about this many recent rows
_PREFETCH_PAIRS = 4  # for each expert. From here on, a pass leaves out hardly any
_BLOCK_BYTES = 2**14
_SCAN_PAIRS = 1024
_INCUMBENCY = tl.constexpr(1.25)  # near ties move no expert, so the prefetch's guess stays right

# `run_experts`, given all but the routes, the experts and `between`.
Products = Callable[..., Tensor]


@triton.jit
def _rank(keys, experts):
    """0 for the largest key. The lower expert wins a tie."""
    ahead = (keys[None, :] > keys[:, None]) | (keys[None, :] == keys[:, None]) & (
        experts[None, :] < experts[:, None]
    )
    return tl.sum(ahead.to(tl.int32), 1)


@triton.jit(do_not_specialize=["pairs"])
def _admit(
    chosen, pairs, weight, popularity, homes, sources, admitted, fetched, in_slots, EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Give the slots to the most popular of the experts that are held or chosen. This copies nothing.

    homes[expert]     itself in the host, or EXPERTS + its slot
    sources[expert]   its home until now if it was chosen and is not `fetched` already, or else -1
    admitted[slot]    its new expert, or -1
    in_slots[pair]    if given, every chosen expert gets a slot, and this is `chosen` in terms of slots
    """
    experts = tl.arange(0, padded(EXPERTS, 32))
    real = experts < EXPERTS
    await_inputs(PDL)
    uses = tl.zeros_like(experts)
    for first in range(0, pairs, BLOCK):
        cells = first + tl.arange(0, BLOCK)
        uses += tl.histogram(tl.load(chosen + cells, mask=cells < pairs, other=0), padded(EXPERTS, 32))
    uses -= tl.where(experts == 0, (BLOCK - pairs % BLOCK) % BLOCK, 0)  # the padding
    share = tl.load(popularity + experts, mask=real, other=0.0) * (1 - weight) + uses * (weight / pairs)
    home = tl.load(homes + experts, mask=real, other=0)
    held, wanted = home >= EXPERTS, uses > 0

    keys = tl.where(held | wanted, share, -1.0)
    if in_slots is not None:
        keys = tl.where(wanted, 2.0, keys)
    else:
        keys = tl.where(held, keys * _INCUMBENCY, keys)
        wanted &= tl.load(fetched + experts, mask=real, other=0) == 0
    kept = _rank(keys, experts) < SLOTS
    entering, leaving = kept & ~held, held & ~kept
    # The nth to enter takes the slot of the nth to leave.
    takes = tl.cumsum(entering.to(tl.int32))[:, None] == tl.cumsum(leaving.to(tl.int32))[None, :]
    taken = tl.sum(tl.where(takes & leaving[None, :], home[None, :], 0), 1)
    new_home = tl.where(entering, taken, tl.where(leaving, experts, home))

    tl.debug_barrier()  # every warp has read the old state
    tl.store(popularity + experts, share, mask=real)
    tl.store(homes + experts, new_home, mask=real)
    tl.store(sources + experts, tl.where(wanted, home, -1), mask=real)
    tl.store(admitted + new_home - EXPERTS, tl.where(entering, experts, -1), mask=kept)
    if in_slots is not None:
        tl.debug_barrier()
        cells = tl.arange(0, BLOCK)
        picks = tl.load(chosen + cells, mask=cells < pairs, other=0)
        tl.store(in_slots + cells, tl.load(homes + picks) - EXPERTS, mask=cells < pairs)


@triton.jit(do_not_specialize=["first_block", "block_count"])
def _gather(
    target, sources, stack, slots, blocks, first_block, block_count, TARGETS: tl.constexpr,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, GRAIN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`target[i] = (stack, then slots)[sources[i]]`, for sources other than -1. Only these blocks."""
    places = tl.arange(0, padded(TARGETS))
    await_inputs(PDL)
    listed = tl.load(sources + places, mask=places < TARGETS, other=-1)
    copied = (listed >= 0).to(tl.int32)
    copies_until = tl.cumsum(copied)
    for item in range(tl.program_id(0), tl.sum(copied) * block_count, tl.num_programs(0)):
        place = tl.sum((copies_until <= item // block_count).to(tl.int32))
        source = tl.load(sources + place)
        block = blocks + 3 * (first_block + item % block_count)
        start, size, first = tl.load(block) * GRAIN, tl.load(block + 1) * GRAIN, tl.load(block + 2) * GRAIN
        cells = first + tl.arange(0, BLOCK)
        if source < EXPERTS:
            data = tl.load(stack + EXPERTS * start + source * size + cells, mask=cells < size)
        else:
            data = tl.load(slots + SLOTS * start + (source - EXPERTS) * size + cells, mask=cells < size)
        tl.store(target + TARGETS * start + place * size + cells, data, mask=cells < size)


class _Layer:
    """One layer's slots, and its views of the host's and the staging buffer."""

    def __init__(
        self, gpu: GpuInfo, experts: Experts, homes: Tensor, memory: Tensor, staging: Tensor
    ) -> None:
        assert experts.in_host is not None
        self.layout = layout = ExpertLayout(experts.gate_up, experts.down)
        self._gpu, self.count, self.slot_count = gpu, len(homes), len(memory) // layout.expert_bytes
        self.in_staging = _reading(experts, layout.views(staging, self.count))
        self.in_slots = _reading(experts, layout.filled(memory, self.slot_count))
        self.homes = homes
        self._popularity = torch.zeros(self.count, device=homes.device)
        self._sources, self._admitted = homes.new_empty(self.count), homes.new_empty(self.slot_count)
        self._none = torch.zeros_like(homes)

        self._grain = math.gcd(64, *layout.sizes)  # the table counts in these, which shows their alignment
        unit = torch.int32 if self._grain >= 4 else torch.uint8
        self.host, self._staging, self._slots = (
            data.view(unit) for data in (experts.in_host, staging, memory)
        )
        gate_up, down = (
            [
                (start, size, first)
                for start, size in places.tolist()
                for first in range(0, size, _BLOCK_BYTES)
            ]
            for places in layout.places
        )
        self._blocks = torch.tensor(gate_up + down, device=homes.device) // self._grain
        self.whole = range(len(self._blocks))
        self.matrices = self.whole[: len(gate_up)], self.whole[len(gate_up) :]

    def admit(self, chosen: Tensor, in_slots: Tensor | None = None, fetched: Tensor | None = None) -> None:
        weight = min(len(chosen) / _MEMORY_TOKENS, 0.5)
        block = _SCAN_PAIRS if in_slots is None else padded(self.slot_count, 128)
        launch(
            self._gpu, _admit, (1,), chosen, chosen.numel(), weight, self._popularity, self.homes,
            self._sources, self._admitted, self._none if fetched is None else fetched, in_slots, self.count,
            self.slot_count, block, num_warps=8,
        )  # fmt: skip

    def fill_slots(self) -> None:
        self._copy(self._slots, self._admitted, self.host, self.whole)

    def stage(self, blocks: range) -> None:
        """Gather the chosen experts, and then pass the admitted ones on to their slots."""
        self._copy(self._staging, self._sources, self.host, blocks)
        self._copy(self._slots, self._admitted, self._staging, blocks)

    def _copy(self, target: Tensor, sources: Tensor, stack: Tensor, blocks: range) -> None:
        unit = target.itemsize
        launch(
            self._gpu, _gather, (2 * self._gpu.multiprocessors,), target, sources, stack, self._slots,
            self._blocks, blocks.start, len(blocks), len(sources), self.count, self.slot_count,
            _BLOCK_BYTES // unit, self._grain // unit,
        )  # fmt: skip


class ExpertCache:
    """The slots of all layers whose experts are offloaded. The first `prefetched` run every row of a pass."""

    def __init__(self, gpu: GpuInfo, layers: Sequence[Experts], slots: int, prefetched: int) -> None:
        device, count = layers[0].scales.device, len(layers[0].scales)
        each = [ExpertLayout(layer.gate_up, layer.down).expert_bytes for layer in layers]
        sizes = [count * max(each), *(slots * size for size in each)]
        torch.cuda.empty_cache()  # of loading's temporaries
        staging, *memories = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split_with_sizes(sizes)
        # Rows start on 16-byte borders, or Triton would compile its kernels again for the others.
        homes = torch.arange(cdiv(count, 4) * 4, dtype=torch.int32, device=device).repeat(len(layers), 1)
        homes[:, :slots] += count
        self._indices = {id(layer): index for index, layer in enumerate(layers)}
        self.layers = [
            _Layer(gpu, layer, row[:count], memory, staging)
            for layer, row, memory in zip(layers, homes, memories, strict=True)
        ]
        ahead = [(layer.layout, layer.host) for layer in self.layers[:prefetched]]
        self._prefetch = ExpertPrefetch(homes, count, ahead, staging)

    def run(self, routes: Routes, experts: Experts, products: Products) -> Tensor:
        index, pairs = self._indices[id(experts)], routes.chosen.numel()
        layer = self.layers[index]
        if index == 0 and pairs >= _PREFETCH_PAIRS * layer.count and _runs_now(routes.chosen):
            self._prefetch.begin()
        if self._prefetch.under_way:
            return self._run_prefetched(index, routes, products)
        if pairs <= layer.slot_count:
            in_slots = torch.empty_like(routes.chosen)
            layer.admit(routes.chosen, in_slots)
            layer.fill_slots()
            return products(routes._replace(chosen=in_slots), layer.in_slots)
        layer.admit(routes.chosen)
        layer.stage(layer.whole)
        return products(routes, layer.in_staging)

    def end_pass(self) -> None:
        self._prefetch.end_pass()

    def _run_prefetched(self, index: int, routes: Routes, products: Products) -> Tensor:
        layer, prefetch = self.layers[index], self._prefetch

        @cache
        def between() -> None:
            prefetch.release(index, 0)
            prefetch.await_next()
            layer.stage(layer.matrices[1])

        layer.admit(routes.chosen, fetched=prefetch.fetched[index])
        try:
            prefetch.await_next()
            layer.stage(layer.matrices[0])
            parts = products(routes, layer.in_staging, between=between)
        finally:  # or a failed product would leave the admitted experts half copied
            between()
        prefetch.release(index, 1)
        return parts


def _runs_now(tensor: Tensor) -> bool:
    """A graph would replay one pass's copies for ever."""
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing and current_precompilation.get() is None


def _reading(experts: Experts, buffer: ExpertBuffer) -> Experts:
    return replace(experts, gate_up=buffer.gate_up, down=buffer.down)
