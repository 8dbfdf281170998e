"""Gemma 3n's text model.

It carries several residual streams (AltUp). A layer guesses how they all change, works out only the active
one, and corrects the guesses by how far off that one was:

    guesses = streams + mixing(active stream) @ streams
    x = norm(guess)                                                       # of the active stream
    result = (guess + norm(attention(x)) + x + norm(low_rank(x))) / sqrt(2)
    result += norm(mlp(norm(result)))
    streams = guesses + (1 + gains(result)) * (result - guess)
    streams[1:] += norm(projection(gelu(gate(active stream)) * per_layer_input))

Streams are [rows, streams, hidden].
"""

from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugllm._config.model.spec import AltUpSpec, ModelSpec
from snugllm._models.blocks import Attention, Mlp, embedding_and_head
from snugllm._models.gemma4 import PerLayerEmbedding, rounded
from snugllm._ops.batch import InputBatch
from snugllm._ops.interface import Ops
from snugllm._ops.packed import Matrix
from snugllm._ops.reference.numerics import ACTIVATIONS
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.reader import Weights

_LEAST_MEAN_SQUARE = 1e-5


class Gemma3n:
    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        assert spec.altup is not None
        self.ops = ops
        self.eps = spec.norm_eps
        self.dtype = weights.dtype
        self.embedding, self.head = embedding_and_head(spec, weights, ops)
        self.embedding_scale = rounded(spec.hidden_size**0.5, weights.dtype)
        self.per_layer = PerLayerEmbedding(spec, weights.under("model"), ops)
        self.per_layer_vocab_size = spec.per_layer_vocab_size
        others = range(spec.altup.streams - 1)
        self.into_streams = [weights.matrix(f"model.altup_projections.{index}") for index in others]
        self.out_of_streams = [weights.matrix(f"model.altup_unembed_projections.{index}") for index in others]
        self.layers = [Layer(spec, spec.altup, index, weights, ops) for index in range(len(spec.layers))]
        self.final_norm = weights.read("model.norm.weight")
        self.last_writer = self.layers[spec.last_writer]

    def forward(self, batch: InputBatch) -> Tensor:
        embedded = self.embedding.embed(batch.token_ids).mul_(self.embedding_scale)
        # The image and audio markers lie past the end of the per-layer table, and take its first row.
        per_layer = self.per_layer(batch.token_ids * (batch.token_ids < self.per_layer_vocab_size), embedded)
        streams = self._projected([embedded] * (1 + len(self.into_streams)), self.into_streams)

        for index, layer in enumerate(self.layers):
            guesses = layer.altup.guess(streams)
            x = self.ops.norm(layer.altup.active(guesses), layer.input_norm, self.eps)
            q, kv = layer.attention.project(x)
            if (rows := batch.logit_rows) is not None and kv and layer is self.last_writer:
                layer.attention.store(batch, kv)
                if not len(rows):
                    return x[:0]
                batch, kv = batch.select(rows), None
                guesses, x, q, per_layer = guesses[rows], x[rows], q[rows], per_layer[rows]
            attended = layer.attention.attend(batch, q, kv)
            streams = layer.after_attention(guesses, x, attended, per_layer[:, index])

        streams = self._projected([stream.contiguous() for stream in streams.unbind(1)], self.out_of_streams)
        return self.ops.norm(streams.mean(1), self.final_norm, self.eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)

    def _projected(self, streams: list[Tensor], matrices: list[Matrix]) -> Tensor:
        """The first stream as it is, and each other one projected and scaled to the first one's size."""
        size, results = _mean_square(streams[0]), streams[:1]
        for stream, matrix in zip(streams[1:], matrices, strict=True):
            projected = self.ops.linear(stream, matrix)
            factor = (size / _mean_square(projected).clamp_(min=_LEAST_MEAN_SQUARE)).sqrt_()
            results.append((projected * factor).to(self.dtype))
        return torch.stack(results, dim=1)


class Layer:
    def __init__(self, spec: ModelSpec, altup: AltUpSpec, index: int, model: Weights, ops: Ops) -> None:
        weights = model.under(f"model.layers.{index}")
        self.ops = ops
        self.eps = spec.norm_eps
        self.activation = spec.activation
        self.altup = AltUp(spec, altup, weights.under("altup"), ops)
        self.input_norm = weights.read("input_layernorm.weight")
        self.attention = Attention(spec, index, model, ops)
        self.post_attention_norm = weights.read("post_attention_layernorm.weight")
        self.low_rank = weights.matrix("laurel.linear_left"), weights.matrix("laurel.linear_right")
        self.post_low_rank_norm = weights.read("laurel.post_laurel_norm.weight")
        self.inverse_sqrt_2 = torch.full((1,), 2**-0.5, device=weights.device)
        self.mlp_norm = weights.read("pre_feedforward_layernorm.weight")
        sparsity, mlp = spec.layers[index].mlp_sparsity, weights.under("mlp")
        self.mlp = SparseMlp(spec, mlp, ops, sparsity) if sparsity else Mlp(spec, mlp, ops)
        self.post_mlp_norm = weights.read("post_feedforward_layernorm.weight")
        output_scale = weights.read("altup.correct_output_scale")
        self.output_scale = output_scale if altup.scales_output else torch.ones_like(output_scale)
        self.per_layer_gate = weights.matrix("per_layer_input_gate")
        self.per_layer_projection = weights.matrix("per_layer_projection")
        self.post_per_layer_norm = weights.read("post_per_layer_input_norm.weight")

    def after_attention(
        self, guesses: Tensor, x: Tensor, attended: Tensor, per_layer_input: Tensor
    ) -> Tensor:
        """The rest of the layer, whose attention read x. Returns the streams."""
        ops, eps = self.ops, self.eps
        result = self.altup.active(guesses) + x
        result, _ = ops.add_norm(result, attended, eps, branch_norm=self.post_attention_norm, next_norm=None)
        low_rank = ops.linear(ops.linear(x, self.low_rank[0]), self.low_rank[1])
        result, x = ops.add_norm(
            result,
            low_rank,
            eps,
            branch_norm=self.post_low_rank_norm,
            scale=self.inverse_sqrt_2,
            next_norm=self.mlp_norm,
        )
        result, _ = ops.add_norm(result, self.mlp(x), eps, branch_norm=self.post_mlp_norm, next_norm=None)
        streams = self.altup.correct(guesses, result)

        x = self.altup.active(streams) * self.output_scale
        gated = ops.gate(x, self.per_layer_gate, self.activation, per_layer_input)
        addition = ops.norm(ops.linear(gated, self.per_layer_projection), self.post_per_layer_norm, eps)
        streams[:, 1:].add_(addition[:, None])
        return streams


class AltUp:
    """Its matrices have only a few rows each, so they are held unpacked."""

    def __init__(self, spec: ModelSpec, altup: AltUpSpec, weights: Weights, ops: Ops) -> None:
        self.ops = ops
        self.eps = spec.norm_eps
        self.active_index = altup.active
        self.router_norm = weights.read("router_norm.weight", dtype=torch.float32) / spec.hidden_size
        self.router, self.mixing, self.gains = (
            dequantize(weights.matrix(name), weights.dtype)
            for name in ("modality_router", "prediction_coefs", "correction_coefs")
        )

    def active(self, streams: Tensor) -> Tensor:
        return streams[:, self.active_index].contiguous()

    def guess(self, streams: Tensor) -> Tensor:
        count = streams.shape[1]
        mixing = linear(self._route(self.active(streams)), self.mixing).view(-1, count, count)
        return torch.baddbmm(streams, mixing, streams)

    def correct(self, guesses: Tensor, result: Tensor) -> Tensor:
        gains = 1 + linear(self._route(result), self.gains)
        error = result - guesses[:, self.active_index]
        return torch.addcmul(guesses, gains[:, :, None], error[:, None])

    def _route(self, x: Tensor) -> Tensor:
        return linear(self.ops.norm(x, self.router_norm, self.eps), self.router).tanh_()


class SparseMlp(Mlp):
    """Of the gate, only what exceeds a cutoff passes: the `sparsity` quantile of a normal fit to its row."""

    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops, sparsity: float) -> None:
        super().__init__(spec, weights, ops)
        self.deviations = NormalDist().inv_cdf(sparsity)

    def inner(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=1)
        deviation, mean = self._deviation_and_mean(gate)
        excess = (gate - mean.add_(deviation, alpha=self.deviations)).relu_()
        return ACTIVATIONS[self.activation](excess).mul_(up)

    def _deviation_and_mean(self, gate: Tensor) -> tuple[Tensor, Tensor]:
        if self.ranks.count == 1:
            return torch.std_mean(gate, dim=1, correction=0, keepdim=True)
        wide = gate.float()
        powers = torch.stack([torch.ones_like(wide), wide, wide.square()]).sum(-1, keepdim=True)
        width, total, squares = self.ranks.sum(powers).unbind()
        mean = total / width
        return (squares / width - mean.square()).relu_().sqrt_().to(gate.dtype), mean.to(gate.dtype)


def _mean_square(x: Tensor) -> Tensor:
    return x.float().square().mean(-1, keepdim=True)
