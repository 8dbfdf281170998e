"""CUDA graphs of the forward pass. Launching a decode step from Python takes longer than running it."""

import gc
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from snugllm._ops.interface import LayerCache
from snugllm._runners.forward import Forward
from snugllm._runners.protocol import RunnerSetup
from snugllm._runners.rows import Rows

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 513, 64))
# A short chunk may pose as decode rows too. Each then reads the context anew: this many tokens at most.
_CHUNK_READS = 2**17

# By device. cuBLAS keeps a workspace for each stream, and dropping a graph may free its stream's. So no two
# sets of graphs share a stream, and streams are reused so that workspaces do not pile up.
_spare_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


class Graphs:
    """One graph for each of a few row counts. A step is padded to the next."""

    def __init__(self, forward: Forward, caches: tuple[LayerCache, ...], setup: RunnerSetup) -> None:
        self._forward = forward
        self._most = min(setup.max_num_seqs, _SIZES[-1])
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        memory = torch.cuda.graph_pool_handle()
        spares = _spare_streams[torch.cuda.current_device()]
        stream = spares.pop() if spares else torch.cuda.Stream()  # type: ignore[no-untyped-call]
        weakref.finalize(self, spares.append, stream)
        gc.collect()  # during a capture, no memory can be given back and no old engine may be closed
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            # The largest goes first, so that the others fit in the memory it took.
            for size in sorted({min(size, self._most) for size in _SIZES}, reverse=True):
                rows = Rows.padding(size, setup.max_num_seqs)
                forward.load(rows)
                forward.run(rows, caches)  # libraries set themselves up on first use, which a capture forbids
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                try:
                    self._graphs[size] = graph, forward.run(rows, caches)
                finally:
                    graph.capture_end()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def suit(self, rows: Rows) -> bool:
        reads = sum(chunk.length * (chunk.start + chunk.length) for chunk in rows.chunks)
        return len(rows) <= self._most and reads <= _CHUNK_READS and not rows.features

    def run(self, rows: Rows) -> Tensor:
        """Every row's final hidden state. The next call overwrites it."""
        size = min(size for size in self._graphs if size >= len(rows))
        graph, hidden = self._graphs[size]
        self._forward.load(rows, padded_to=size)
        graph.replay()
        return hidden[: len(rows)]
