"""Gemma 4's text model, in all its shapes.

Each layer computes, with a different weight in every norm,

    stream += norm(attention(norm(stream)))
    stream += norm(mlp(norm(stream)))                                     # or, where there are experts:
    stream += norm(norm(mlp(norm(stream))) + norm(experts(norm(stream))))
    stream += norm(projection(gelu(gate(stream)) * per_layer_input))      # E2B and E4B
    stream *= scalar
"""

import torch
from torch import Tensor

from snugllm._config.model.spec import ModelSpec
from snugllm._models.blocks import Attention, Embedding, Mlp, Model, rounded
from snugllm._models.stream import Branch, PostNorm, PreNorm, Stream, make_headroom
from snugllm._ops.batch import InputBatch
from snugllm._ops.interface import SideBranch
from snugllm._weights.loader import Weights


class Gemma4(Model):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        super().__init__(spec, weights)
        self.per_layer = PerLayerEmbedding(spec, weights.under("model")) if spec.per_layer_dim else None
        self.layers: list[Layer] = []
        for index, layer in enumerate(spec.layers):
            kv_source = None if layer.kv_source is None else self.layers[layer.kv_source].attention
            self.layers.append(Layer(spec, index, weights.under(f"model.layers.{index}"), kv_source))

    def hidden_states(self, batch: InputBatch) -> Tensor:
        embedded = self.embedding(batch.token_ids)
        for row, features in batch.features:
            embedded[row : row + len(features)] = features
        per_layer = self.per_layer(batch.token_ids, embedded, batch.adapters) if self.per_layer else None
        stream = Stream(self.ops, self.eps, batch, embedded, per_layer)
        del embedded, per_layer  # the stream frees them when it can
        for layer in self.layers:
            layer(stream)
        return self.final_norm(stream)


class Layer:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights, kv_source: Attention | None) -> None:
        self.input_norm = PreNorm(weights.read("input_layernorm.weight"))
        # Q, K and V each meet a norm next, unless a bias or a rounding comes between.
        exact = spec.qkv_bias or spec.rounds_activations
        shrunk = 1.0 if exact else make_headroom(self.input_norm.weight, weights.dtype)
        self.attention = Attention(spec, index, weights.under("self_attn"), kv_source, shrunk)
        self.post_attention_norm = PostNorm(weights.read("post_attention_layernorm.weight"))
        self.feed_forward = Moe(spec, weights) if spec.experts else FeedForward(spec, weights)
        self.per_layer_input = PerLayerInput(spec, index, weights) if spec.per_layer_dim else None
        self.scalar = weights.read("layer_scalar")

    def __call__(self, stream: Stream) -> None:
        stream += self.post_attention_norm(self.attention(self.input_norm(stream), stream))
        stream += self.feed_forward(stream)
        if self.per_layer_input:
            stream += self.per_layer_input(stream.read(), stream)
        stream *= self.scalar


class FeedForward:
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.pre_norm = PreNorm(weights.read("pre_feedforward_layernorm.weight"))
        shrunk = 1.0 if spec.rounds_activations else make_headroom(self.pre_norm.weight, weights.dtype)
        self.mlp = Mlp(spec, weights.under("mlp"), shrunk)
        self.post_norm = PostNorm(weights.read("post_feedforward_layernorm.weight"), shrunk)

    def __call__(self, stream: Stream) -> Branch:
        return self.post_norm(self.mlp(self.pre_norm(stream), stream.batch.adapters))


class Moe:
    """A dense MLP with routed experts beside it. It, they and the router each have their own pre-norm."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        assert spec.experts is not None
        names = "pre_feedforward_layernorm.weight", "pre_feedforward_layernorm_2.weight", "router.scale"
        self.pre_norms = PreNorm(weights.read(*names, dtype=torch.float32).view(3, -1))
        self.pre_norms.weight[2] *= spec.hidden_size**-0.5
        shrunk = make_headroom(self.pre_norms.weight[:2], weights.dtype)
        self.mlp = Mlp(spec, weights.under("mlp"), shrunk)
        self.experts = weights.experts(spec.experts.per_token, spec.activation, shrunk)
        self.mlp_norm = weights.read("post_feedforward_layernorm_1.weight")
        self.experts_norm = weights.read("post_feedforward_layernorm_2.weight")
        self.post_norm = PostNorm(weights.read("post_feedforward_layernorm.weight"), shrunk)

    def __call__(self, stream: Stream) -> Branch:
        mlp_input, experts_input, router_input = self.pre_norms(stream).unbind()
        adapters = stream.batch.adapters
        parts = self.experts(experts_input, router_input, adapters)
        return self.post_norm(
            self.mlp(mlp_input, adapters), SideBranch(parts, self.experts_norm, self.mlp_norm)
        )


class PerLayerInput:
    """The branch by which a layer takes in its own embedding of the token."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self.index, self.activation = index, spec.activation
        self.input_gate = weights.linear("per_layer_input_gate")
        self.projection = weights.linear("per_layer_projection")
        self.post_norm = PostNorm(weights.read("post_per_layer_input_norm.weight"))

    def __call__(self, x: Tensor, stream: Stream) -> Branch:
        assert stream.per_layer is not None
        adapters = stream.batch.adapters
        gated = self.input_gate.gate(x, self.activation, stream.per_layer[:, self.index], adapters)
        return self.post_norm(self.projection(gated, adapters))


class PerLayerEmbedding:
    """Each layer's own small embedding of a token:

        (table[token] * sqrt(dim) + norm(projection(embedded) / sqrt(hidden))) / sqrt(2)

    A long prefill makes this tensor large, so no constant gets a pass over it. Dividing a norm's input by
    sqrt(hidden) equals multiplying its eps by hidden, and sqrt(2) goes into the two terms' weights.
    """

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.ops = weights.ops
        self.dim = spec.per_layer_dim
        self.eps = spec.norm_eps * spec.hidden_size
        self.table = Embedding("embed_tokens_per_layer", spec.per_layer_vocab_size, weights)
        self.table_scale = rounded(self.dim**0.5, weights.dtype) * 2**-0.5
        self.projection = weights.linear("per_layer_model_projection")
        self.norm = weights.read("per_layer_projection_norm.weight", dtype=torch.float32) * 2**-0.5

    def __call__(self, token_ids: Tensor, embedded: Tensor, adapters: Tensor | None) -> Tensor:
        """[rows, layers, dim]"""
        inputs = self.ops.norm(self.projection(embedded, adapters).reshape(-1, self.dim), self.norm, self.eps)
        inputs.add_(self.table(token_ids).view(-1, self.dim), alpha=self.table_scale)
        return inputs.view(len(token_ids), -1, self.dim)
