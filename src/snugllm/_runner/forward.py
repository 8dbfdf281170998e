"""Turns a Step into an InputBatch at fixed device addresses, which is what lets a CUDA graph replay it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from snugllm._models.load import Model
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.layer_cache import LayerCache
from snugllm._ops.transfer import Mirror
from snugllm._runner.adapters import SlotAdapters
from snugllm._runner.drafters.protocol import Drafter
from snugllm._runner.latest import LatestTokens
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import LAST_SAMPLED, Step

MAX_DECODE_CHUNK = 8  # up to this many tokens, attending row by row beats a prefill tile


class Forward:
    """`load` moves a step to the device. `draft` and `run` are device work alone.

    The inputs' addresses depend only on the row count. So the work may be captured for some number of
    decode rows, and replayed after any `load` that pads to that number.
    """

    def __init__(
        self, model: Model, drafter: Drafter | None, latest: LatestTokens, setup: RunnerSetup
    ) -> None:
        self._model, self._drafter, self._latest = model, drafter, latest
        self.adapters = SlotAdapters(model.adapters, setup) if model.adapters else None
        self._spare_slot = setup.max_num_seqs
        capacity = _aligned(max(setup.max_num_batched_tokens, setup.max_num_seqs))
        self._inputs = Mirror(3 * capacity, torch.int32, setup.device)
        self._resolved_inputs = self._inputs.tensor.new_zeros(3, capacity)

    def load(self, step: Step, caches: tuple[LayerCache, ...], padded_to: int | None = None) -> InputBatch:
        """Copy the rows in one transfer. Padded, all are decode rows, and the spare slot fills them up."""
        width = 1 + step.drafts
        used = len(step.token_ids) * width
        rows = padded_to or used
        packed = np.zeros((3, _aligned(rows)), np.int32)
        packed[:, :used] = _rows_of(step)
        packed[1, used:], packed[2, used:] = np.arange(packed.shape[1] - used) % width, self._spare_slot
        packed[1, packed[0] == LAST_SAMPLED] = 0  # the device knows better
        self._inputs.write(packed, will_change=bool(step.media))
        token_ids, positions, slots = self._columns(rows)
        chunks = () if padded_to else chunks_of(step, short_chunks(step))
        return InputBatch(token_ids, slots, positions, caches, chunks, query_len=width)

    def draft(self, batch: InputBatch) -> Tensor:
        """Guess the loaded batch's drafts, and leave them where `run` finds them."""
        assert self._drafter is not None
        latest = self._resolved(batch, len(batch.slots) // batch.query_len, query_len=1)
        drafts = self._drafter.propose(latest, batch.query_len - 1)
        self._latest.set_drafts(latest.slots, drafts)
        return drafts

    def run(self, batch: InputBatch) -> Tensor:
        """The final hidden states of the loaded batch."""
        if self.adapters:
            batch = replace(batch, adapters=self.adapters.of(batch.slots))
        return self._model.forward(self._resolved(batch, len(batch.slots), batch.query_len))

    def _resolved(self, batch: InputBatch, rows: int, query_len: int) -> InputBatch:
        """All rows or each run's first, with the true token and position in each that is LAST_SAMPLED."""
        resolved = self._resolved_inputs[:, :rows]
        self._latest.resolve(self._columns(len(batch.slots)), batch.query_len, resolved)
        token_ids, positions, slots = resolved
        return replace(batch, token_ids=token_ids, positions=positions, slots=slots, query_len=query_len)

    def _columns(self, rows: int) -> Tensor:
        return self._inputs.tensor[: 3 * _aligned(rows)].view(3, -1)[:, :rows]


def empty_step(drafts: int = 0) -> Step:
    """Loaded with padding, its rows touch only the null slab."""
    none = np.zeros(0, np.int32)
    return Step(none, none, none, np.zeros(0, np.bool_), none, drafts=drafts)


def short_chunks(step: Step) -> int:
    """How many of a step's first chunks run as decode rows."""
    return int(step.counts.searchsorted(MAX_DECODE_CHUNK, side="right"))


def chunks_of(step: Step, first: int) -> tuple[Chunk, ...]:
    """The step's chunks from `first` on, with their places among its rows."""
    if first == len(step.slots):
        return ()
    fields = np.column_stack([step.slots, step.counts.cumsum() - step.counts, step.starts, step.counts])
    return tuple(Chunk(*chunk) for chunk in fields[first:].tolist())


def split_for_kv_sharing(step: Step) -> tuple[Step, Step]:
    """The long chunks; and the short ones, with the last token of each long one that samples."""
    short = short_chunks(step)
    short_rows = step.counts[:short].sum()
    long = slice(short, None)
    chunks = Step(
        step.slots[long],
        step.starts[long],
        step.counts[long],
        step.samples[long],
        step.token_ids[short_rows:],
    )
    counts = step.counts.copy()
    counts[long] = step.samples[long]
    starts, kept = step.starts + step.counts - counts, counts > 0
    last_rows = step.counts.cumsum()[long][step.samples[long]] - 1
    token_ids = np.append(step.token_ids[:short_rows], step.token_ids[last_rows])
    return chunks, Step(
        step.slots[kept], starts[kept], counts[kept], step.samples[kept], token_ids, media=step.media
    )


def _rows_of(step: Step) -> np.ndarray:
    """Token ids, positions and slots, with a column for each row of the batch."""
    if len(step.token_ids) == len(step.slots):
        return np.array([step.token_ids, step.starts, step.slots]).repeat(1 + step.drafts, axis=1)
    first_rows = step.counts.cumsum() - step.counts
    positions = (step.starts - first_rows).repeat(step.counts) + np.arange(len(step.token_ids))
    return np.array([step.token_ids, positions, step.slots.repeat(step.counts)])


def _aligned(count: int) -> int:
    """Arrays start on 16-byte borders, or Triton would compile its kernels again for the others."""
    return max(-(-count // 4) * 4, 4)
