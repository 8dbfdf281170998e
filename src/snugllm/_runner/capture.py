"""Records device work as CUDA graphs, which run in less time than Python needs to launch their kernels."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch
from torch import Tensor

Work = Callable[[], Tensor]
_R = TypeVar("_R")


class Capture(Protocol):
    def __call__(self, work: Callable[[], _R], try_first: bool, /) -> Callable[[], _R]: ...


# By device. cuBLAS keeps a workspace for each stream, and dropping a graph may free its stream's. So no two
# sets of graphs share a stream, and streams are reused so that workspaces do not pile up.
_spare_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


@contextmanager
def capturing(owner: object) -> Iterator[Capture]:
    """Yields a function from work to its replay. The graphs live as long as `owner`.

    They share their memory, so a result lasts only until any of them is replayed.
    """
    memory = torch.cuda.graph_pool_handle()
    spares = _spare_streams[torch.cuda.current_device()]
    stream = spares.pop() if spares else torch.cuda.Stream()  # type: ignore[no-untyped-call]
    weakref.finalize(owner, spares.append, stream)

    def capture(work: Callable[[], _R], try_first: bool) -> Callable[[], _R]:
        if try_first:  # libraries set themselves up on first use, which a capture forbids
            work()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(memory, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()

        def replay() -> _R:
            graph.replay()
            return result

        return replay

    gc.collect()  # during a capture, no memory can be given back and no old engine may be closed
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        yield capture
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
