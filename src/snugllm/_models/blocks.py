"""The parts that all families share: embeddings, projections, rope tables, attention and the gated MLP.

Each gives its whole result, even where a rank holds only a share of its weights.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm._config.model.spec import GEMMAS, ModelSpec
from snugllm._config.model.split import vocabulary_part
from snugllm._ops.batch import InputBatch
from snugllm._ops.interface import Ops
from snugllm._ops.layer_cache import AttentionLayer
from snugllm._ops.reference.numerics import ACTIVATIONS
from snugllm._ops.reference.packed import dequantize, map_rows
from snugllm._weights.matrices import reorder_rows, reordered, split_order
from snugllm._weights.reader import Linear, Weights

KeysAndValues = tuple[Tensor, Tensor]


class TokenTable:
    """A matrix that has a row for each token. A rank holds one run of those rows."""

    def __init__(self, name: str, size: int, weights: Weights, ops: Ops) -> None:
        self.ops = ops
        self.matrix = weights.matrix(name)
        self.size = size
        self.dtype = weights.dtype
        self.ranks = ranks = weights.ranks
        self.own = vocabulary_part(size, ranks.count, ranks.index)
        self.longest_run = len(vocabulary_part(size, ranks.count, 0))

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return self._rows(token_ids)
        rows = token_ids - self.own.start
        held = rows.clamp(0, len(self.own) - 1)
        return self.ranks.sum(self._rows(held).masked_fill_((held != rows)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ranks.join(self.ops.linear(hidden, self.matrix), self.longest_run, self.size)

    def _rows(self, rows: Tensor) -> Tensor:
        """Of a packed table, only these rows are unpacked."""
        return dequantize(map_rows(self.matrix, lambda tensor: tensor.index_select(0, rows)), self.dtype)


def embedding_and_head(spec: ModelSpec, weights: Weights, ops: Ops) -> tuple[TokenTable, TokenTable]:
    embedding = TokenTable("model.embed_tokens", spec.vocab_size, weights, ops)
    return embedding, embedding if spec.tied_head else TokenTable("lm_head", spec.vocab_size, weights, ops)


@dataclass(frozen=True)
class Projection:
    """Modules that read one input, with their outputs side by side. Only unlike schemes split the product."""

    ops: Ops
    parts: list[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        if len(self.parts) == 1:
            return self.ops.linear(x, *self.parts[0])
        return torch.cat([self.ops.linear(x, *part) for part in self.parts], dim=1)


class Attention:
    """One layer's attention, in steps, so that a pass can drop rows between storing and attending."""

    def __init__(self, spec: ModelSpec, index: int, model: Weights, ops: Ops) -> None:
        weights = model.under(f"model.layers.{index}.self_attn")
        self.ops = ops
        self.ranks = model.ranks
        self.index = index
        self.spec = layer = spec.layers[index]
        self.eps = spec.norm_eps
        self.frequencies = torch.tensor(layer.rope.frequencies, dtype=torch.float32, device=model.device)
        # Phi-3 ships the fused matrix. KV-shared layers have only Q, and k_eq_v layers have no V.
        self.qkv = Projection(ops, weights.linears("qkv_proj", "q_proj", "k_proj", "v_proj"))
        self.output = Projection(ops, weights.linears("o_proj"))
        self.value_norm = spec.family in GEMMAS
        self.query_norm = weights.read("q_norm.weight") if spec.qk_norm else None
        writer = index if layer.kv_source is None else layer.kv_source
        self.key_norm = model.read(f"model.layers.{writer}.self_attn.k_norm.weight") if spec.qk_norm else None

    def project(self, x: Tensor) -> tuple[Tensor, KeysAndValues | None]:
        """Raw queries, keys and values: views of one product."""
        layer = self.spec
        qkv = self.qkv(x)
        if layer.kv_source is not None:
            return qkv, None
        q_width, kv_width = layer.q_heads * layer.head_dim, layer.kv_heads * layer.head_dim
        if layer.k_eq_v:
            q, k = qkv.split_with_sizes((q_width, kv_width), dim=1)
            return q, (k, k)
        q, k, v = qkv.split_with_sizes((q_width, kv_width, kv_width), dim=1)
        return q, (k, v)

    def store(self, batch: InputBatch, kv: KeysAndValues) -> None:
        self.ops.store(self._layer(batch), batch, self._rope_table(batch), *kv)

    def attend(self, batch: InputBatch, q: Tensor, kv: KeysAndValues | None) -> Tensor:
        """Store `kv` if given, attend, and project the heads back to the stream's width."""
        layer, rope = self._layer(batch), self._rope_table(batch)
        if batch.observer:
            batch.observer(self.index, layer, q, kv)
        heads = self.ops.attend(layer, batch, rope, q, kv)
        return self.ranks.sum(self.output(heads))

    def _rope_table(self, batch: InputBatch) -> Tensor:
        rope = self.spec.rope
        return batch.once(
            rope, lambda: self.ops.rope_table(batch.positions, self.frequencies, rope.amplitude)
        )

    def _layer(self, batch: InputBatch) -> AttentionLayer:
        cache = batch.caches[self.index]
        return AttentionLayer(self.spec, cache, self.eps, self.query_norm, self.key_norm, self.value_norm)


class Mlp:
    """`down(activation(gate(x)) * up(x))`."""

    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        self.ops = ops
        self.ranks = weights.ranks
        self.activation = spec.activation
        [(down, down_bias)] = weights.linears("down_proj")
        # Gate and up can just as well give their outputs in the order in which down is stored.
        down, order = split_order(down)
        self.down = Linear(down, down_bias)
        parts = [
            Linear(
                reorder_rows(weight, order), bias if bias is None or order is None else reordered(bias, order)
            )
            for weight, bias in weights.linears("gate_up_proj", "gate_proj", "up_proj")
        ]
        self.gate_up = Projection(ops, parts)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ranks.sum(self.ops.linear(self.inner(x), *self.down))

    def inner(self, x: Tensor) -> Tensor:
        if len(self.gate_up.parts) == 1:
            weight, bias = self.gate_up.parts[0]
            return self.ops.gated_linear(x, weight, self.activation, bias)
        gate, up = self.gate_up(x).chunk(2, dim=1)
        return ACTIVATIONS[self.activation](gate) * up
