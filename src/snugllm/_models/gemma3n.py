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
from snugllm._models.blocks import Attention, Mlp, Model
from snugllm._models.gemma4 import PerLayerEmbedding, PerLayerInput
from snugllm._models.stream import PostNorm, PreNorm, Stream
from snugllm._ops.batch import InputBatch
from snugllm._ops.reference.numerics import ACTIVATIONS
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.linear import Linear
from snugllm._weights.loader import Weights

_LEAST_MEAN_SQUARE = 1e-5


class Gemma3n(Model):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        assert spec.altup is not None
        super().__init__(spec, weights)
        self.per_layer = PerLayerEmbedding(spec, weights.under("model"))
        others = range(spec.altup.streams - 1)
        self.into_streams = [weights.linear(f"model.altup_projections.{index}") for index in others]
        self.out_of_streams = [weights.linear(f"model.altup_unembed_projections.{index}") for index in others]
        self.layers: list[Layer] = []
        for index, layer in enumerate(spec.layers):
            kv_source = None if layer.kv_source is None else self.layers[layer.kv_source].attention
            self.layers.append(Layer(spec, index, weights.under(f"model.layers.{index}"), kv_source))

    def hidden_states(self, batch: InputBatch) -> Tensor:
        ids, embedded = batch.token_ids, self.embedding(batch.token_ids)
        # The image and audio markers lie past the end of the per-layer table, and take its first row.
        per_layer = self.per_layer(ids * (ids < self.per_layer.table.size), embedded, batch.adapters)
        copies = [embedded] * (1 + len(self.into_streams))
        projected = _projected(copies, self.into_streams, batch.adapters)
        streams = Stream(self.ops, self.eps, batch, projected, per_layer)
        del projected
        for layer in self.layers:
            layer(streams)
        apart = [each.contiguous() for each in streams.read().unbind(1)]
        results = _projected(apart, self.out_of_streams, streams.batch.adapters)
        return self.ops.norm(results.mean(1), self.final_norm.weight, self.eps)


class Layer:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights, kv_source: Attention | None) -> None:
        assert spec.altup is not None
        self.altup = AltUp(spec, spec.altup, weights.under("altup"))
        self.input_norm = weights.read("input_layernorm.weight")
        self.attention = Attention(spec, index, weights.under("self_attn"), kv_source)
        self.post_attention_norm = PostNorm(weights.read("post_attention_layernorm.weight"))
        self.low_rank_in = weights.linear("laurel.linear_left")
        self.low_rank_out = weights.linear("laurel.linear_right")
        self.post_low_rank_norm = PostNorm(weights.read("laurel.post_laurel_norm.weight"))
        self.inverse_sqrt_2 = torch.full((1,), 2**-0.5, device=weights.device)
        self.mlp_norm = PreNorm(weights.read("pre_feedforward_layernorm.weight"))
        sparsity, mlp = spec.layers[index].mlp_sparsity, weights.under("mlp")
        self.mlp = SparseMlp(spec, mlp, sparsity) if sparsity else Mlp(spec, mlp)
        self.post_mlp_norm = PostNorm(weights.read("post_feedforward_layernorm.weight"))
        output_scale = weights.read("altup.correct_output_scale")
        self.output_scale = output_scale if spec.altup.scales_output else torch.ones_like(output_scale)
        self.per_layer_input = PerLayerInput(spec, index, weights)

    def __call__(self, streams: Stream) -> None:
        ops, eps, batch, altup = streams.ops, streams.eps, streams.batch, self.altup
        streams.replace(altup.guess(streams.read()))
        x = ops.norm(altup.active(streams.read()), self.input_norm, eps)
        attended = self.attention(x, streams)
        if streams.batch is not batch:  # attention has dropped rows
            x = x[batch.logit_rows]

        adapters = streams.batch.adapters
        result = Stream(ops, eps, streams.batch, altup.active(streams.read()) + x)
        result += self.post_attention_norm(attended)
        result += self.post_low_rank_norm(self.low_rank_out(self.low_rank_in(x, adapters), adapters))
        result *= self.inverse_sqrt_2
        result += self.post_mlp_norm(self.mlp(self.mlp_norm(result), adapters))

        corrected = altup.correct(streams.read(), result.read())
        branch = self.per_layer_input(altup.active(corrected) * self.output_scale, streams)
        corrected[:, 1:].add_(ops.norm(branch.output, self.per_layer_input.post_norm.weight, eps)[:, None])
        streams.replace(corrected)


class AltUp:
    """Its matrices have only a few rows each, so they are held unpacked."""

    def __init__(self, spec: ModelSpec, altup: AltUpSpec, weights: Weights) -> None:
        self.ops = weights.ops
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

    def __init__(self, spec: ModelSpec, weights: Weights, sparsity: float) -> None:
        super().__init__(spec, weights)
        self.ranks = weights.ranks
        self.deviations = NormalDist().inv_cdf(sparsity)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        gate, up = self.gate_up(x, adapters).chunk(2, dim=1)
        deviation, mean = self._deviation_and_mean(gate)
        excess = (gate - mean.add_(deviation, alpha=self.deviations)).relu_()
        return self.down(ACTIVATIONS[self.activation](excess).mul_(up), adapters)

    def _deviation_and_mean(self, gate: Tensor) -> tuple[Tensor, Tensor]:
        if self.ranks.count == 1:
            return torch.std_mean(gate, dim=1, correction=0, keepdim=True)
        wide = gate.float()
        powers = torch.stack([torch.ones_like(wide), wide, wide.square()]).sum(-1, keepdim=True)
        width, total, squares = self.ranks.sum(powers).unbind()
        mean = total / width
        return (squares / width - mean.square()).relu_().sqrt_().to(gate.dtype), mean.to(gate.dtype)


def _projected(streams: list[Tensor], projections: list[Linear], adapters: Tensor | None) -> Tensor:
    """The first stream as it is, and each other one projected and scaled to the first one's size."""
    size, results = _mean_square(streams[0]), streams[:1]
    for stream, projection in zip(streams[1:], projections, strict=True):
        projected = projection(stream, adapters)
        factor = (size / _mean_square(projected).clamp_(min=_LEAST_MEAN_SQUARE)).sqrt_()
        results.append((projected * factor).to(stream.dtype))
    return torch.stack(results, dim=1)


def _mean_square(x: Tensor) -> Tensor:
    return x.float().square().mean(-1, keepdim=True)
