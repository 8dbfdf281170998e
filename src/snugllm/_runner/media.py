"""Puts the features of a step's images and sounds in the place of their rows' embeddings."""

from collections import OrderedDict
from dataclasses import replace

import torch
from torch import Tensor

from snugllm._config.media import MAX_TOKENS
from snugllm._models.towers import Towers
from snugllm._ops.batch import InputBatch
from snugllm._runner.adapters import SlotAdapters
from snugllm._runner.forward import chunks_of, short_chunks
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Adapter, Media, Step


class MediaRows:
    """Keeps recent features, so that an input is encoded once however many chunks or samples it runs in."""

    def __init__(self, setup: RunnerSetup, device: torch.device, dtype: torch.dtype) -> None:
        self._spec = setup.media
        self.towers = Towers(
            setup.media,
            setup.spec.hidden_size,
            setup.weights,
            device,
            dtype,
            setup.seed,
            setup.streamed,
            setup.offload.towers,
        )
        # Enough for all that one step touches: it may begin inside one input, and end inside another.
        self._most_tokens = setup.max_num_batched_tokens + 2 * max(MAX_TOKENS.values())
        self.most_bytes = self._most_tokens * setup.spec.hidden_size * dtype.itemsize
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()
        for kind in self._spec.modalities:  # a fault shows now, and not in a user's first request
            self.towers(kind, self.towers.blank(kind, 2))

    def encode_largest(self) -> None:
        for kind in self._spec.modalities:
            self.towers(kind, self.towers.blank(kind, MAX_TOKENS[kind]))

    def add_to(self, batch: InputBatch, step: Step, adapters: SlotAdapters | None) -> InputBatch:
        """The step's loaded batch, with its features."""
        # Decode rows come first, so from the first chunk with media on, even short ones stay chunks.
        first = min(step.media[0][0], short_chunks(step))
        chunks, features = dict(enumerate(chunks_of(step, first), first)), []
        for index, item in step.media:
            chunk = chunks[index]
            start, end = max(item.start, chunk.start), min(item.end, chunk.start + chunk.length)
            row = chunk.first_row + start - chunk.start
            batch.token_ids[row : row + end - start] = self._spec.pad_token_id  # for the per-layer embeddings
            whole = self._features(item, adapters.for_towers(chunk.slot) if adapters else None)
            features.append((row, whole[start - item.start : end - item.start]))
            if self._spec.modalities[item.kind].bidirectional:
                chunks[index] = chunk._replace(blocks=(*chunk.blocks, (start, end)))
        return replace(batch, chunks=tuple(chunks.values()), features=tuple(features))

    def _features(self, item: Media, adapter: Adapter | None) -> Tensor:
        recent, key = self._recent, item.digest + (adapter.digest if adapter else b"")
        if key not in recent:
            while sum(map(len, recent.values())) + item.length > self._most_tokens:
                recent.popitem(last=False)
            recent[key] = self.towers(item.kind, item.inputs, adapter)
        recent.move_to_end(key)
        return recent[key]
