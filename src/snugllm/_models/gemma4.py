"""Gemma 4's text model, in all its shapes.

Each layer computes, with a different weight in every norm,

    stream += norm(attention(norm(stream)))
    stream += norm(mlp(norm(stream)))                                     # or, where there are experts:
    stream += norm(norm(mlp(norm(stream))) + norm(experts(norm(stream))))
    stream += norm(projection(gelu(gate(stream)) * per_layer_input))      # E2B and E4B
    stream *= scalar

Every addition is fused with the norms around it, so a layer receives its input already normalised.
"""

import torch
from torch import Tensor

from snugllm._config.model.spec import ModelSpec
from snugllm._models.blocks import Attention, Mlp, TokenTable, embedding_and_head
from snugllm._models.headroom import restore_gate, shrink
from snugllm._ops.batch import InputBatch
from snugllm._ops.interface import Experts, Ops, SideBranch
from snugllm._weights.matrices import reorder_rows, split_order
from snugllm._weights.reader import Weights


class Gemma4:
    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        self.ops = ops
        self.eps = spec.norm_eps
        self.embedding, self.head = embedding_and_head(spec, weights, ops)
        self.embedding_scale = rounded(spec.hidden_size**0.5, weights.dtype)
        self.per_layer = PerLayerEmbedding(spec, weights.under("model"), ops) if spec.per_layer_dim else None
        self.layers = [Layer(spec, index, weights, ops) for index in range(len(spec.layers))]
        self.next_norms = [layer.input_norm for layer in self.layers[1:]]
        self.next_norms.append(weights.read("model.norm.weight"))
        self.last_writer = self.layers[spec.last_writer]

    def forward(self, batch: InputBatch) -> Tensor:
        stream = self.embedding.embed(batch.token_ids).mul_(self.embedding_scale)
        for row, features in batch.features:
            stream[row : row + len(features)] = features
        per_layer = self.per_layer(batch.token_ids, stream) if self.per_layer else None
        x = self.ops.norm(stream, self.layers[0].input_norm, self.eps)

        for index, layer in enumerate(self.layers):
            q, kv = layer.attention.project(x)
            if (rows := batch.logit_rows) is not None and kv and layer is self.last_writer:
                layer.attention.store(batch, kv)
                if not len(rows):
                    return stream[:0]
                batch, stream, q, kv = batch.select(rows), stream[rows], q[rows], None
                per_layer = None if per_layer is None else per_layer[rows]
            attended = layer.attention.attend(batch, q, kv)
            own_input = None if per_layer is None else per_layer[:, index]
            stream, x = layer.after_attention(stream, attended, own_input, self.next_norms[index])
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)


class Layer:
    def __init__(self, spec: ModelSpec, index: int, model: Weights, ops: Ops) -> None:
        weights = model.under(f"model.layers.{index}")
        self.ops = ops
        self.eps = spec.norm_eps
        self.ranks = model.ranks
        self.activation = spec.activation
        self.input_norm = weights.read("input_layernorm.weight")
        self.attention = Attention(spec, index, model, ops)
        self.post_attention_norm = weights.read("post_attention_layernorm.weight")
        self.mlp = Mlp(spec, weights.under("mlp"), ops)
        self.post_mlp_norm = weights.read("post_feedforward_layernorm.weight")
        self.scalar = weights.read("layer_scalar")

        self.experts: Experts | None = None
        if spec.experts:
            down, order = split_order(weights.matrix("experts.down_proj"))
            self.experts = Experts(
                router=weights.matrix("router.proj"),
                scales=weights.read("router.per_expert_scale"),
                gate_up=reorder_rows(weights.matrix("experts.gate_up_proj"), order),
                down=down,
                per_token=spec.experts.per_token,
            )
            self.post_dense_norm = weights.read("post_feedforward_layernorm_1.weight")
            self.post_experts_norm = weights.read("post_feedforward_layernorm_2.weight")
            # The MLP, the experts and the router each read the same stream through a norm of their own.
            readers = (
                "pre_feedforward_layernorm.weight",
                "pre_feedforward_layernorm_2.weight",
                "router.scale",
            )
            self.mlp_norm = weights.read(*readers, dtype=torch.float32).view(3, -1)
            self.mlp_norm[2] *= spec.hidden_size**-0.5
        else:
            self.mlp_norm = weights.read("pre_feedforward_layernorm.weight")

        if spec.per_layer_dim:
            self.per_layer_gate = weights.matrix("per_layer_input_gate")
            self.per_layer_projection = weights.matrix("per_layer_projection")
            self.post_per_layer_norm = weights.read("post_per_layer_input_norm.weight")

        self.mlp_shrunk = 1.0
        if weights.dtype is torch.float16:
            self._make_headroom(spec, index)

    def _make_headroom(self, spec: ModelSpec, index: int) -> None:
        if not spec.qkv_bias:
            self.attention.eps *= shrink(self.input_norm) ** 2  # Q, K and V each have a norm next
        self.mlp_shrunk = shrink(self.mlp_norm[:2] if self.experts else self.mlp_norm)
        restore_gate(self.mlp.gate_up.parts[0].weight, spec.layers[index].mlp_width, self.mlp_shrunk)
        if self.experts:
            restore_gate(self.experts.gate_up, self.experts.down.shape[-1], self.mlp_shrunk)

    def after_attention(
        self, stream: Tensor, attended: Tensor, per_layer_input: Tensor | None, next_norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rest of the layer. Returns the stream, and the stream under the next layer's input norm."""
        ops, eps = self.ops, self.eps
        stream, x = ops.add_norm(
            stream, attended, eps, branch_norm=self.post_attention_norm, next_norm=self.mlp_norm
        )

        side = None
        if self.experts:
            x, experts_input, router_input = x.unbind()
            parts = ops.experts(experts_input, router_input, self.experts, self.activation)
            if self.ranks.count > 1:
                parts = self.ranks.sum(parts.sum(1, keepdim=True))
            side = SideBranch(parts, self.post_experts_norm, self.post_dense_norm)
        branch, branch_norm, shrunk = self.mlp(x), self.post_mlp_norm, self.mlp_shrunk

        if per_layer_input is not None:
            stream, _ = ops.add_norm(
                stream, branch, eps, branch_norm=branch_norm, side=side, shrunk=shrunk, next_norm=None
            )
            gated = ops.gate(stream, self.per_layer_gate, self.activation, per_layer_input)
            branch, branch_norm = ops.linear(gated, self.per_layer_projection), self.post_per_layer_norm
            side, shrunk = None, 1.0

        return ops.add_norm(
            stream,
            branch,
            eps,
            branch_norm=branch_norm,
            side=side,
            shrunk=shrunk,
            scale=self.scalar,
            next_norm=next_norm,
        )


class PerLayerEmbedding:
    """Each layer's own small embedding of a token:

        (table[token] * sqrt(dim) + norm(projection(embedded) / sqrt(hidden))) / sqrt(2)

    A long prefill makes this tensor large, so no constant gets a pass over it. Dividing a norm's input by
    sqrt(hidden) equals multiplying its eps by hidden, and sqrt(2) goes into the two terms' weights.
    """

    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        self.ops = ops
        self.dim = spec.per_layer_dim
        self.eps = spec.norm_eps * spec.hidden_size
        self.table = TokenTable("embed_tokens_per_layer", spec.per_layer_vocab_size, weights, ops)
        self.table_scale = rounded(self.dim**0.5, weights.dtype) * 2**-0.5
        self.projection = weights.matrix("per_layer_model_projection")
        self.norm = weights.read("per_layer_projection_norm.weight", dtype=torch.float32) * 2**-0.5

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """[rows, layers, dim]"""
        projected = self.ops.linear(embedded, self.projection).reshape(-1, self.dim)
        inputs = self.ops.norm(projected, self.norm, self.eps)
        inputs.add_(self.table.embed(token_ids).view(-1, self.dim), alpha=self.table_scale)
        return inputs.view(len(token_ids), -1, self.dim)


def rounded(scale: float, dtype: torch.dtype) -> float:
    """The model was trained with its embedding scales rounded to the weights' type."""
    return torch.tensor(scale).to(dtype).item()
