"""Runs experts that live in host memory. The GPU keeps each layer's most used ones, in *slots*.

All is decided on the device, so it works inside a CUDA graph. An expert crosses the link at most once a pass.

    few rows:   host --missing--> slots, and the products read the slots
    more rows:  host --missing--> staging <--held-- slots, and the products read the staging buffer
    a prompt:   the same for every expert, on a second stream, under the layer's attention

One staging buffer serves all layers. From it, experts that have become popular go on to the slots.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.expert_buffer import ExpertBuffer, ExpertLayout
from snugllm._ops.gpu.info import GpuInfo, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.routing import Routes
from snugllm._ops.interface import Experts

_MEMORY_TOKENS = 32  # an expert's popularity is its share of about this many recent rows
_PREFETCH_PAIRS = 4  # for each expert. From here on, a pass leaves out hardly any
_BLOCK_BYTES = 2**14
_PREFETCH_PROGRAMS = 16  # enough to fill the link
_SCAN_PAIRS = 1024


@triton.jit
def _rank(keys, experts):
    """0 for the largest key. The lower expert wins a tie."""
    ahead = (keys[None, :] > keys[:, None]) | (keys[None, :] == keys[:, None]) & (
        experts[None, :] < experts[:, None]
    )
    return tl.sum(ahead.to(tl.int32), 1)


@triton.jit(do_not_specialize=["pairs"])
def _admit(
    chosen, pairs, weight, popularity, homes, sources, admitted, in_slots, EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Give the slots to the most popular of the experts that are held or chosen. This copies nothing.

    homes[expert]     itself in the host, or EXPERTS + its slot
    sources[expert]   its home until now if it was chosen, or else -1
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


@triton.jit(do_not_specialize=["least", "end"])
def _gather(
    target, sources, least, end, stack, slots, blocks, TARGETS: tl.constexpr, EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, GRAIN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`target[i] = (stack, then slots)[sources[i]]`, for sources in [least, end)."""
    places = tl.arange(0, padded(TARGETS))
    await_inputs(PDL)
    listed = tl.load(sources + places, mask=places < TARGETS, other=-1)
    copied = ((listed >= least) & (listed < end)).to(tl.int32)
    copies_until = tl.cumsum(copied)
    for item in range(tl.program_id(0), tl.sum(copied) * BLOCKS, tl.num_programs(0)):
        place = tl.sum((copies_until <= item // BLOCKS).to(tl.int32))
        source = tl.load(sources + place)
        block = blocks + 3 * (item % BLOCKS)
        start, size, first = tl.load(block) * GRAIN, tl.load(block + 1) * GRAIN, tl.load(block + 2) * GRAIN
        cells = first + tl.arange(0, BLOCK)
        if source < EXPERTS:
            data = tl.load(stack + EXPERTS * start + source * size + cells, mask=cells < size)
        else:
            data = tl.load(slots + SLOTS * start + (source - EXPERTS) * size + cells, mask=cells < size)
        tl.store(target + TARGETS * start + place * size + cells, data, mask=cells < size)


class _Layer:
    """One layer's slots, and its views of the host's and the staging buffer."""

    def __init__(self, gpu: GpuInfo, experts: Experts, slots: int, memory: Tensor, staging: Tensor) -> None:
        assert experts.in_host is not None
        layout, device = ExpertLayout(experts.gate_up, experts.down), staging.device
        self._gpu, self.count, self.slot_count = gpu, len(experts.scales), slots
        self.host = ExpertBuffer(experts.in_host, experts.gate_up, experts.down)
        self.staging = layout.views(staging, self.count)
        self.slots = layout.filled(memory, slots)
        self.homes = torch.arange(self.count, dtype=torch.int32, device=device)
        self.homes[:slots] += self.count
        self._popularity = torch.zeros(self.count, device=device)
        self.sources, self.admitted = self.homes.new_empty(self.count), self.homes.new_empty(slots)
        self.next: _Layer | None = None

        self._grain = math.gcd(64, *layout.sizes)  # the table counts in these, which shows their alignment
        self._unit = torch.int32 if self._grain >= 4 else torch.uint8
        places = zip(layout.starts, layout.sizes, strict=True)
        blocks = [(start, size, first) for start, size in places for first in range(0, size, _BLOCK_BYTES)]
        self._blocks = torch.tensor(blocks, device=device) // self._grain

    def admit(self, chosen: Tensor, in_slots: Tensor | None) -> None:
        weight = min(len(chosen) / _MEMORY_TOKENS, 0.5)
        block = _SCAN_PAIRS if in_slots is None else padded(self.slot_count, 128)
        launch(
            self._gpu, _admit, (1,), chosen, chosen.numel(), weight, self._popularity, self.homes,
            self.sources, self.admitted, in_slots, self.count, self.slot_count, block, num_warps=8,
        )  # fmt: skip

    def gather(self, target: ExpertBuffer, sources: Tensor, stack: ExpertBuffer) -> None:
        self._copy(target, sources, range(self.count + self.slot_count), stack)

    def stage_all(self) -> None:
        """The slow part has few programs, which leaves the rest of the GPU to other work."""
        self._copy(self.staging, self.homes, range(self.count, self.count + self.slot_count), self.host)
        self._copy(self.staging, self.homes, range(self.count), self.host, _PREFETCH_PROGRAMS)

    def _copy(
        self, target: ExpertBuffer, sources: Tensor, only: range, stack: ExpertBuffer, programs: int = 0
    ) -> None:
        unit = self._unit
        launch(
            self._gpu, _gather, (programs or 2 * self._gpu.multiprocessors,), target.data.view(unit), sources,
            only.start, only.stop, stack.data.view(unit), self.slots.data.view(unit), self._blocks,
            len(sources), self.count, self.slot_count, len(self._blocks), _BLOCK_BYTES // unit.itemsize,
            self._grain // unit.itemsize,
        )  # fmt: skip


class ExpertCache:
    """The slots of all layers whose experts are offloaded. The first `prefetched` run every row of a pass."""

    def __init__(self, gpu: GpuInfo, layers: Sequence[Experts], slots: int, prefetched: int) -> None:
        device = layers[0].scales.device
        each = [ExpertLayout(layer.gate_up, layer.down).expert_bytes for layer in layers]
        sizes = [len(layers[0].scales) * max(each), *(slots * size for size in each)]
        torch.cuda.empty_cache()  # of loading's temporaries
        staging, *memories = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split_with_sizes(sizes)
        self.layers = {
            id(layer): _Layer(gpu, layer, slots, memory, staging)
            for layer, memory in zip(layers, memories, strict=True)
        }
        for layer, following in pairwise(list(self.layers.values())[:prefetched]):
            layer.next = following
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._prefetching: _Layer | None = None

    def run(self, routes: Routes, experts: Experts, products: Callable[[Routes, Experts], Tensor]) -> Tensor:
        layer, pairs = self.layers[id(experts)], routes.chosen.numel()
        staged = self._prefetching is layer
        self.await_prefetch()
        if pairs <= layer.slot_count:
            in_slots = torch.empty_like(routes.chosen)
            layer.admit(routes.chosen, in_slots)
            layer.gather(layer.slots, layer.admitted, layer.host)
            return products(routes._replace(chosen=in_slots), _reading(experts, layer.slots))

        layer.admit(routes.chosen, None)
        if not staged:
            layer.gather(layer.staging, layer.sources, layer.host)
        layer.gather(layer.slots, layer.admitted, layer.staging)
        parts = products(routes, _reading(experts, layer.staging))
        if layer.next and pairs >= _PREFETCH_PAIRS * layer.count:
            self._prefetch(layer.next)
        return parts

    def await_prefetch(self) -> None:
        """Make the current stream, not the host, wait."""
        if self._prefetching and self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._prefetching = None

    def _prefetch(self, layer: _Layer) -> None:
        if self._stream is None:
            layer.stage_all()
        elif torch.cuda.is_current_stream_capturing():
            return  # a decode step has too little other work to hide a copy under
        else:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                layer.stage_all()
        self._prefetching = layer


def _reading(experts: Experts, buffer: ExpertBuffer) -> Experts:
    return replace(experts, gate_up=buffer.gate_up, down=buffer.down)
