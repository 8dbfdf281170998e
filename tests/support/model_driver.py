"""Runs a model with no scheduler or runner: each sequence has a slot, and slabs of its own."""

import torch

from snugllm._config.cache_formats import FORMATS
from snugllm._config.model.reader import read_spec
from snugllm._kv_cache.layout import plan_layout
from snugllm._models.load import load_model
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.cpu import fastest_ops
from snugllm._ops.layer_cache import LayerCache


class ModelDriver:
    def __init__(
        self,
        folder,
        *,
        length=128,
        slots=2,
        dtype="float32",
        compact=True,
        max_model_len=None,
        ops=None,
        quantization=None,
    ):
        self.spec = spec = read_spec(folder, max_model_len, quantization)
        self.model = load_model(spec, folder, ops or fastest_ops(), "cpu", getattr(torch, dtype), seed=0)
        self.layout = layout = plan_layout(spec, FORMATS[dtype], compact)
        tables, slabs = [], 1
        for group in layout.groups:
            count = slots * group.slabs_for(length)
            tables.append(torch.arange(slabs, slabs + count, dtype=torch.int32).view(slots, -1))
            slabs += count
        pool = torch.full((slabs, layout.slab_bytes), 0xFF, dtype=torch.uint8)  # NaN in every float type
        writers = [i if layer.kv_source is None else layer.kv_source for i, layer in enumerate(spec.layers)]
        self.caches = tuple(LayerCache.of(pool, layout, i, tables) for i in writers)

    @torch.inference_mode()
    def run(self, sequences, chunk_sizes, narrow=False):
        """Feed the sequences side by side, each in chunks of its sizes. Returns {(slot, position): logits}.

        With `narrow`, only chunks of one token and those that precede one ask for logits, as in generation.
        """
        logits, starts = {}, [0] * len(sequences)
        for turn in range(max(map(len, chunk_sizes))):
            live = sorted((sizes[turn], slot) for slot, sizes in enumerate(chunk_sizes) if turn < len(sizes))
            places, chunks, wanted = [], [], []
            for size, slot in live:
                if size > 1:
                    chunks.append(Chunk(slot, len(places), starts[slot], size))
                places += [(slot, starts[slot] + offset) for offset in range(size)]
                starts[slot] += size
                if 1 in chunk_sizes[slot][turn : turn + 2]:
                    wanted.append(len(places) - 1)
            kept = [places[row] for row in wanted] if narrow else places
            logit_rows = torch.tensor(wanted, dtype=torch.int64) if narrow else None
            slots, positions = torch.tensor(places, dtype=torch.int32).T.contiguous()
            token_ids = torch.tensor([sequences[slot][at] for slot, at in places], dtype=torch.int32)
            hidden = self.model.forward(
                InputBatch(token_ids, slots, positions, self.caches, tuple(chunks), logit_rows=logit_rows)
            )
            logits.update(zip(kept, self._capped(self.model.logits(hidden).float()), strict=True))
        return logits

    def _capped(self, logits):
        cap = self.spec.logit_cap
        return logits if cap is None else cap * torch.tanh(logits / cap)
