"""CUDA graphs of drafting, of the forward pass and of sampling, for each of a few shapes of step."""

from bisect import bisect_left
from functools import partial

from torch import Tensor

from snugllm._ops.layer_cache import LayerCache
from snugllm._runner.capture import Capture, Work, capturing
from snugllm._runner.forward import Forward, empty_step, short_chunks
from snugllm._runner.picker import GRAPHED_LOGPROBS, Pick, Picker
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Ints, Step

_SIZES = (1, 2, 4, 8, 16, 32, 40, 48, *range(64, 256, 32), *range(256, 513, 64))
_DRAFTING_SIZES = tuple(sorted({3, 6, 12, 24, *_SIZES} - {40}))  # each request of padding is several rows
# A short chunk may pose as decode rows too. Each then reads the context anew: this many tokens at most.
_CHUNK_READS = 2**17


class Graphs:
    """A graph's shape is a size, in runs of rows, and the width of a run. A step is padded to the next size.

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
        self._forward, self._picker, self._caches = forward, picker, caches
        self._sizes = {1: sorted({min(size, setup.max_num_seqs) for size in _SIZES})}  # by width
        for drafts, requests in setup.drafting_requests.items():
            self._sizes[1 + drafts] = sorted({min(size, requests) for size in _DRAFTING_SIZES})
        self._drafts: dict[tuple[int, int], Work] = {}
        self._passes: dict[tuple[int, int], Work] = {}
        self._picks: dict[tuple[int, int], Pick] = {}
        # The largest go first, so that the others fit in the memory they took.
        shapes = [(size, width) for width, sizes in self._sizes.items() for size in sizes]
        shapes.sort(key=lambda shape: -shape[0] * shape[1])
        with capturing(self) as capture:
            for size, width in (shape for shape in shapes if shape[0] * shape[1] <= setup.graphed_rows):
                first = not self._picks
                self._picks[size, width] = _captured(picker.padding(size, width), capture, first or not again)
            for size, width in shapes:
                batch = forward.load(empty_step(width - 1), caches, padded_to=size * width)
                if width > 1:
                    self._drafts[size, width] = capture(partial(forward.draft, batch), True)
                self._passes[size, width] = capture(partial(forward.run, batch), not (again and self._passes))

    def suit(self, step: Step) -> bool:
        short = short_chunks(step)
        counts, starts = step.counts[short:].tolist(), step.starts[short:].tolist()
        reads = sum(count * (start + count) for count, start in zip(counts, starts, strict=True))
        fits = len(step.token_ids) <= self._sizes[1 + step.drafts][-1]
        return fits and reads <= _CHUNK_READS and not step.media

    def load(self, step: Step) -> tuple[Work, Work]:
        """What gives the step's drafts, and what gives every row's final hidden state."""
        runs, width = len(step.token_ids), 1 + step.drafts
        shape = self._size_for(runs, width), width
        self._forward.load(step, self._caches, padded_to=shape[0] * width)
        return lambda: self._drafts[shape]()[:runs], lambda: self._passes[shape]()[: runs * width]

    def load_pick(self, hidden: Tensor, slots: Ints, most_logprobs: int) -> Pick | None:
        """If graphs can take it. Padding follows the results, and the next replay overwrites them."""
        requests, width = len(slots), len(hidden) // len(slots)
        if requests > self._sizes[width][-1] or most_logprobs > GRAPHED_LOGPROBS:
            return None
        if pick := self._picks.get((size := self._size_for(requests, width), width)):
            self._picker.load(hidden, slots, padded_to=size)
        return pick

    def _size_for(self, runs: int, width: int) -> int:
        return self._sizes[width][bisect_left(self._sizes[width], runs)]


def _captured(pick: Pick, capture: Capture, try_first: bool) -> Pick:
    """No replay holds on to the logits, so every shape's take the same memory."""
    head, draw = capture(pick.head, try_first), capture(pick.draw, try_first)
    return Pick(head, draw, capture(lambda: list(pick.score()), try_first))
