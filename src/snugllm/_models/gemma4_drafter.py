"""Gemma 4's drafter: four small layers that have only queries, and attend to their target's cache.

From the target's hidden state at the last cached position, and the token sampled from it, it computes

    state = layers(pre_projection([embedding(token), hidden]))
    token, hidden = argmax(head(state)), post_projection(state)

and goes round again for each further draft. Every round attends from that same position.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from snugllm._config.model.spec import DrafterSpec, ModelSpec
from snugllm._config.model.tensors import TOKEN_ORDERING
from snugllm._models.gemma4 import Gemma4, Layer
from snugllm._models.stream import PreNorm, Stream
from snugllm._ops.batch import InputBatch
from snugllm._ops.interface import Ops
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.ranking import argmax
from snugllm._weights.linear import Linear
from snugllm._weights.loader import Weights
from snugllm._weights.matrices import split_nibbles


class Gemma4Drafter:
    def __init__(self, spec: ModelSpec, weights: Weights, target: Gemma4) -> None:
        assert spec.drafter is not None
        self.ops, self.eps, self.embedding = weights.ops, spec.norm_eps, target.embedding
        self.pre_projection = weights.linear("pre_projection")
        self.layers: list[Layer] = []
        for index, layer in enumerate(spec.layers):
            assert layer.kv_source is not None
            kv_source = target.layers[layer.kv_source].attention
            self.layers.append(Layer(spec, index, weights.under(f"model.layers.{index}"), kv_source))
        self.final_norm = PreNorm(weights.read("model.norm.weight"))
        self.post_projection = weights.linear("post_projection")
        self.guess = _load_head("model.embed_tokens" if spec.tied_head else "lm_head", spec.drafter, weights)

    def draft(self, batch: InputBatch, hidden: Tensor, count: int) -> Tensor:
        """[rows, count] tokens. The batch's positions are the last cached, and its tokens come after them."""
        token_ids, drafts = batch.token_ids, list[Tensor]()
        while True:
            joined = self.embedding(token_ids, beside=hidden)
            stream = Stream(self.ops, self.eps, batch, self.pre_projection(joined))
            for layer in self.layers:
                layer(stream)
            state = self.final_norm(stream)
            drafts.append(token_ids := self.guess(state))
            if len(drafts) == count:
                return torch.stack(drafts, dim=1)
            hidden = self.post_projection(state)


def _load_head(name: str, spec: DrafterSpec, weights: Weights) -> Callable[[Tensor], Tensor]:
    """From states to guesses. Each is a real id, since the next round embeds it: even from NaN."""
    if spec.centroids:
        return CentroidHead(name, spec, weights)
    linear = weights.linear(name)
    if isinstance(linear.weight, PackedMatrix) and linear.weight.is_int8_by_row:
        return TwoPassHead(linear.weight, weights.ops)
    return DenseHead(linear)


class DenseHead:
    def __init__(self, linear: Linear) -> None:
        self.logits = linear

    def __call__(self, state: Tensor) -> Tensor:
        logits = self.logits(state)
        return argmax(logits, self.logits.ops).clamp_(0, logits.shape[1] - 1)


class TwoPassHead:
    """Reads half of an int8 head: its codes' high four bits make a shortlist, which all eight then rank."""

    def __init__(self, weight: PackedMatrix, ops: Ops) -> None:
        self.ops = ops
        self.high_bits, self.low_bits = split_nibbles(weight)

    def __call__(self, state: Tensor) -> Tensor:
        assert self.high_bits.row_scales is not None
        rough = self.ops.linear(state, self.high_bits)
        return self.ops.refined_argmax(rough, state, self.low_bits, self.high_bits.row_scales)


class CentroidHead:
    """Scores the centroids of the vocabulary's clusters, and then only the tokens in the best clusters."""

    def __init__(self, name: str, spec: DrafterSpec, weights: Weights) -> None:
        self.centroids, self.top = weights.linear("masked_embedding.centroids"), spec.top_centroids
        self.token_ids = weights.read(TOKEN_ORDERING, dtype=torch.int64).view(spec.centroids, -1)
        rows = weights.linear(name).embed(self.token_ids.flatten(), weights.dtype)
        self.clusters = rows.view(*self.token_ids.shape, -1)

    def __call__(self, state: Tensor) -> Tensor:
        best = self.centroids(state).topk(self.top, sorted=False).indices
        logits = self.clusters[best].flatten(1, 2) @ state[:, :, None]
        return self.token_ids[best].flatten(1).gather(1, logits.argmax(1))[:, 0]
