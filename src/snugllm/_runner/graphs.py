"""CUDA graphs of the forward pass and of sampling. They run in less time than Python needs to launch them."""

import gc
import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from snugllm._ops.layer_cache import LayerCache
from snugllm._runner.forward import Forward
from snugllm._runner.picker import Picker
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.rows import Rows
from snugllm._step import Ints

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 513, 64))
# A short chunk may pose as decode rows too. Each then reads the context anew: this many tokens at most.
_CHUNK_READS = 2**17

# By device. cuBLAS keeps a workspace for each stream, and dropping a graph may free its stream's. So no two
# sets of graphs share a stream, and streams are reused so that workspaces do not pile up.
_spare_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


class _Graph:
    """Graphs share their memory, so a result lasts only until any of them is replayed."""

    def __init__(self, run: Callable[[], Tensor], memory: "torch.cuda._POOL_HANDLE", try_first: bool) -> None:
        if try_first:  # libraries set themselves up on first use, which a capture forbids
            run()
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(memory, capture_error_mode="thread_local")
        try:
            self._result = run()
        finally:
            self._graph.capture_end()

    def replay(self, rows: int) -> Tensor:
        self._graph.replay()
        return self._result[:rows]


class Graphs:
    """Graphs for each of a few row counts. A step is padded to the next.

    `again` says that the same kernels were captured before, so that only the stream is new to the libraries.
    """

    def __init__(
        self,
        forward: Forward,
        picker: Picker,
        caches: tuple[LayerCache, ...],
        setup: RunnerSetup,
        again: bool,
    ) -> None:
        self._forward, self._picker = forward, picker
        self._most = min(setup.max_num_seqs, _SIZES[-1])
        self._sizes = sorted({min(size, self._most) for size in _SIZES})
        pick_sizes = [size for size in self._sizes if size <= picker.most_rows]
        self.most_picks = max(pick_sizes, default=0)
        self._passes: dict[int, _Graph] = {}
        self._picks: dict[tuple[int, bool], _Graph] = {}
        memory = torch.cuda.graph_pool_handle()
        spares = _spare_streams[torch.cuda.current_device()]
        stream = spares.pop() if spares else torch.cuda.Stream()  # type: ignore[no-untyped-call]
        weakref.finalize(self, spares.append, stream)
        gc.collect()  # during a capture, no memory can be given back and no old engine may be closed
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            # The largest go first, so that the others fit in the memory they took.
            for size in reversed(pick_sizes):
                picker.load_padding(size)
                for greedy in False, True:
                    try_first = not again or size == self.most_picks
                    self._picks[size, greedy] = _Graph(partial(picker.run, size, greedy), memory, try_first)
            for size in reversed(self._sizes):
                rows = Rows.padding(size, setup.max_num_seqs)
                forward.load(rows)
                try_first = not again or size == self._most
                self._passes[size] = _Graph(partial(forward.run, rows, caches), memory, try_first)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def suit(self, rows: Rows) -> bool:
        reads = sum(chunk.length * (chunk.start + chunk.length) for chunk in rows.chunks)
        return len(rows) <= self._most and reads <= _CHUNK_READS and not rows.features

    def run(self, rows: Rows) -> Tensor:
        """Every row's final hidden state. The next replay overwrites it."""
        size = self._size_for(len(rows))
        self._forward.load(rows, padded_to=size)
        return self._passes[size].replay(len(rows))

    def pick(self, hidden: Tensor, slots: Ints, positions: Ints, greedy: bool) -> Tensor:
        """The tokens of at most `most_picks` plain rows. The next replay overwrites them."""
        size = self._size_for(len(slots))
        self._picker.load(hidden, slots, positions, padded_to=size)
        return self._picks[size, greedy].replay(len(slots))

    def _size_for(self, rows: int) -> int:
        return self._sizes[bisect_left(self._sizes, rows)]
