"""The parts that all families share. Each gives its whole result, even on a rank that holds only a shard."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from snugllm._config.model.spec import GEMMAS, ModelSpec
from snugllm._config.model.split import vocabulary_part
from snugllm._models.stream import PreNorm, Stream
from snugllm._ops.batch import InputBatch
from snugllm._ops.layer_cache import AttentionLayer
from snugllm._weights.loader import Weights


class Model(ABC):
    """No method waits for the device or copies from the host, so CUDA graphs can capture them."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.ops, self.eps, self.adapters = weights.ops, spec.norm_eps, weights.adapters
        scale = rounded(spec.hidden_size**0.5, weights.dtype) if spec.family in GEMMAS else 1.0
        self.embedding = Embedding("model.embed_tokens", spec.vocab_size, weights, scale)
        self.head = self.embedding if spec.tied_head else Embedding("lm_head", spec.vocab_size, weights)
        self.final_norm = PreNorm(weights.read("model.norm.weight"))

    def forward(self, batch: InputBatch) -> Tensor:
        """Write the rows to the cache, and return their hidden states under the final norm."""
        try:
            return self.hidden_states(batch)
        except _NoLogitsWantedError:
            return self.final_norm.weight[None][:0]
        finally:
            self.ops.end_pass()

    @abstractmethod
    def hidden_states(self, batch: InputBatch) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in the model's dtype. The sampler applies the spec's `logit_cap`."""
        return self.head.logits(hidden)


class _NoLogitsWantedError(Exception):
    """Ends a pass over the middle of a prompt as soon as the cache is written."""


class Embedding:
    """A matrix that has a row for each token. A rank holds one run of those rows."""

    def __init__(self, name: str, size: int, weights: Weights, scale: float = 1.0) -> None:
        self.linear = weights.linear(name)
        self.size, self.scale, self.dtype = size, scale, weights.dtype
        self.ranks = ranks = weights.ranks
        self.own = vocabulary_part(size, ranks.count, ranks.index)
        self.longest_run = len(vocabulary_part(size, ranks.count, 0))

    def __call__(self, token_ids: Tensor, beside: Tensor | None = None) -> Tensor:
        """The tokens' scaled rows, each followed by its row of `beside`."""
        if self.ranks.count == 1:
            return self.linear.embed(token_ids, self.dtype, self.scale, beside)
        wanted = token_ids - self.own.start
        held = wanted.clamp(0, len(self.own) - 1)
        rows = self.linear.embed(held, self.dtype, self.scale).masked_fill_((held != wanted)[:, None], 0)
        rows = self.ranks.sum(rows)
        return rows if beside is None else torch.cat([rows, beside], dim=1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ranks.join(self.linear(hidden), self.longest_run, self.size)


class Attention:
    """With a `kv_source`, it has only queries, and reads that layer's cache. x comes times `shrunk`."""

    def __init__(
        self,
        spec: ModelSpec,
        index: int,
        weights: Weights,
        kv_source: "Attention | None" = None,
        shrunk: float = 1.0,
    ) -> None:
        self.ops = weights.ops
        self.index = index
        self.spec = layer = spec.layers[index]
        self.writer: int = kv_source.index if kv_source else index
        self.writes_last = not kv_source and index == spec.last_writer
        self.eps = spec.norm_eps * shrunk**2
        self.frequencies = torch.tensor(layer.rope.frequencies, dtype=torch.float32, device=weights.device)
        # Phi-3 ships the fused matrix. KV-shared layers have only Q, and k_eq_v layers have no V.
        self.qkv = weights.linear("qkv_proj", "q_proj", "k_proj", "v_proj")
        self.output = weights.linear("o_proj")
        self.value_norm = spec.family in GEMMAS
        self.query_norm = weights.read("q_norm.weight") if spec.qk_norm else None
        self.key_norm: Tensor | None = None
        if spec.qk_norm:
            self.key_norm = kv_source.key_norm if kv_source else weights.read("k_norm.weight")

    def __call__(self, x: Tensor, stream: Stream) -> Tensor:
        """The last layer that writes the cache also drops the stream's rows that need no logits."""
        q, kv = self._split(self.qkv(x, stream.batch.adapters))
        batch, cache = stream.batch, stream.batch.caches[self.writer]
        layer = AttentionLayer(self.spec, cache, self.eps, self.query_norm, self.key_norm, self.value_norm)
        if self.writes_last and kv and (rows := batch.logit_rows) is not None:
            self.ops.store(layer, batch, self._rope_table(batch), *kv)
            if not len(rows):
                raise _NoLogitsWantedError
            stream.keep(rows)
            batch, q, kv = stream.batch, q[rows], None
        if batch.observer:
            batch.observer(self.index, layer, q, kv)
        return self.output(self.ops.attend(layer, batch, self._rope_table(batch), q, kv), batch.adapters)

    def _split(self, qkv: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        layer = self.spec
        if layer.kv_source is not None:
            return qkv, None
        q_width, kv_width = layer.q_heads * layer.head_dim, layer.kv_heads * layer.head_dim
        if layer.k_eq_v:
            q, k = qkv.split_with_sizes((q_width, kv_width), dim=1)
            return q, (k, k)
        q, k, v = qkv.split_with_sizes((q_width, kv_width, kv_width), dim=1)
        return q, (k, v)

    def _rope_table(self, batch: InputBatch) -> Tensor:
        rope = self.spec.rope
        return batch.once(
            rope, lambda: self.ops.rope_table(batch.positions, self.frequencies, rope.amplitude)
        )


class Mlp:
    """`down(activation(gate(x)) * up(x))`. Where x comes times `shrunk`, so does the result."""

    def __init__(self, spec: ModelSpec, weights: Weights, shrunk: float = 1.0) -> None:
        self.activation = spec.activation
        self.gate_up, self.down = weights.gate_up_and_down(shrunk)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.gate_up.mlp(x, self.activation, self.down, adapters)


def rounded(scale: float, dtype: torch.dtype) -> float:
    """Gemma was trained with its embedding scales rounded to the weights' type."""
    return torch.tensor(scale).to(dtype).item()
