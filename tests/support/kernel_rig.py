"""One attention layer on a shuffled pool, driven through the kernels and through the float64 reference."""

import itertools
from dataclasses import replace

import numpy as np
import torch

from snugllm._config.cache_formats import FORMATS
from snugllm._config.model.spec import LayerSpec, ModelSpec, RopeSpec
from snugllm._kv_cache.layout import CacheLayout, plan_layout
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.layer_cache import AttentionLayer, LayerCache
from snugllm._ops.reference import ReferenceOps

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOUND = 5e-3


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def layer_spec(head_dim, q_heads=4, kv_heads=2, window=None, k_eq_v=False, pairs=None):
    pairs = pairs or (head_dim // 8 if k_eq_v else head_dim // 2)
    rope = RopeSpec(
        tuple(10000 ** (-pair / pairs) for pair in range(pairs)), head_dim // 2 if k_eq_v else pairs
    )
    return LayerSpec(q_heads, kv_heads, head_dim, rope, head_dim**-0.5, 8, window, k_eq_v)


def storable(layers):
    """The name of each layer with that of each format that can hold its heads."""
    pairs = itertools.product(layers, FORMATS)
    return [(layer, fmt) for layer, fmt in pairs if layers[layer].head_dim % FORMATS[fmt].dim_grain == 0]


def in_random_bases(cache):
    """Every head gets channel scales and a Householder vector of its own, in formats of 8 bits or fewer."""
    if cache.group.format.bits > 8:
        return cache
    cache = cache.with_channel_scales(1.0, 1.0)
    for basis in cache.key_basis, cache.value_basis:
        basis[:, 0].uniform_(-0.7, 0.7).exp_()
        basis[:, 1] = torch.nn.functional.normalize(torch.randn_like(basis[:, 1]), dim=-1) * 2**0.5
    return cache


def shuffled_pool(layout, slots, length, device="cpu"):
    """A pool of NaN, and for each group a table that covers `length` tokens of every slot."""
    columns = [group.slabs_for(length) for group in layout.groups]
    slabs = slots * sum(columns)
    pool = torch.full((slabs + 1, layout.slab_bytes), 255, dtype=torch.uint8, device=device)
    shuffled = (torch.randperm(slabs, device=device) + 1).int().view(slots, -1)
    return pool, [table.contiguous() for table in shuffled.split(columns, dim=1)]


class Rig:
    """The second layer of two. The pool starts as NaN, so any read of an unwritten row shows."""

    def __init__(
        self, spec, fmt, slots, length, dtype=torch.bfloat16, norms=True, compact=True, bases=True, slab=None
    ):
        """`slab` is (tokens, bytes of padding), as other layers beside these would make it."""
        torch.manual_seed(0)
        model = ModelSpec("gemma4", (spec,) * 2, 8, 8, length, 1e-6, "silu", True, "bfloat16")
        self.layout = plan_layout(model, FORMATS[fmt], compact)
        if slab:
            group = replace(self.layout.groups[0], slab_tokens=slab[0])
            self.layout = CacheLayout((group,), slab[0] * group.bytes_per_token + slab[1])
        self.pool, tables = shuffled_pool(self.layout, slots, length, DEVICE)
        weights = (torch.rand(2, spec.head_dim, device=DEVICE) + 0.5).to(dtype) if norms else (None, None)
        cache = LayerCache.of(self.pool, self.layout, 1, tables)
        self.layer = AttentionLayer(spec, in_random_bases(cache) if bases else cache, 1e-6, *weights, norms)
        self.spec, self.dtype = spec, dtype

    def batch(self, runs):
        """From (slot, start, length) runs. Those of one token must come first."""
        slots = np.concatenate([np.full(length, slot, np.int32) for slot, _, length in runs])
        positions = np.concatenate(
            [np.arange(start, start + length, dtype=np.int32) for _, start, length in runs]
        )
        first_rows = np.cumsum([0] + [length for *_, length in runs]).tolist()
        chunks = tuple(
            Chunk(slot, row, start, n)
            for (slot, start, n), row in zip(runs, first_rows, strict=False)
            if n > 1
        )
        columns = np.zeros_like(slots), slots, positions
        return InputBatch(*(torch.from_numpy(column).to(DEVICE) for column in columns), chunks=chunks)

    def projections(self, batch):
        """Strided views of one product, as a model makes them. K and V lie off centre, as real ones do."""
        widths = [
            heads * self.spec.head_dim
            for heads in (self.spec.q_heads, self.spec.kv_heads, self.spec.kv_heads)
        ]
        q, k, v = (
            (torch.randn(len(batch.slots), sum(widths), device=DEVICE) + 0.25).to(self.dtype).split(widths, 1)
        )
        return q, (k, k if self.spec.k_eq_v else v)

    def rope(self, ops, batch):
        return ops.rope_table(batch.positions, torch.tensor(self.spec.rope.frequencies, device=DEVICE), 1.0)

    def fill(self, runs):
        """Write history with the reference ops."""
        ops, batch = ReferenceOps(), self.batch(runs)
        ops.store(self.layer, batch, self.rope(ops, batch), *self.projections(batch)[1])

    def spoil_stale_copies(self, runs):
        """Point at NaN the precise copies that a request would have shed by now."""
        if (precise := self.layer.cache.precise) is not None:
            for slot, start, _ in runs:
                precise.table[slot, 1 : precise.group.first_column(start)] = 0

    def found_and_expected(self, ops, batch, q, kv):
        """The kernels' attention, and float64 attention over the codes that they stored."""
        found, oracle = ops.attend(self.layer, batch, self.rope(ops, batch), q, kv), ReferenceOps()
        return found, oracle.attend(self.layer, batch, self.rope(oracle, batch), q.double(), None)

    def attention_errors(self, ops, runs, blocks=(), drafts=False):
        """Each run's relative error in `found_and_expected`.

        The last run gets the `blocks`. With `drafts` all runs are equally long, and errors are by row.
        """
        self.fill([(slot, 0, start) for slot, start, _ in runs if start])
        batch = self.batch(runs)
        self.spoil_stale_copies(runs)
        if drafts:
            batch = replace(batch, chunks=(), query_len=runs[0][2])
        if blocks:
            batch = replace(batch, chunks=(*batch.chunks[:-1], batch.chunks[-1]._replace(blocks=blocks)))
        found, expected = self.found_and_expected(ops, batch, *self.projections(batch))
        lengths = 1 if drafts else [length for *_, length in runs]
        return [
            relative_error(*pair) for pair in zip(found.split(lengths), expected.split(lengths), strict=True)
        ]
