"""Llama, and the families that differ from it only in their spec: Mistral, Qwen2, Qwen3 and Phi-3.

Each layer computes

    stream += attention(norm(stream))
    stream += mlp(norm(stream))

Every addition is fused with the norm that follows it, so a layer receives its input already normalised.
"""

from torch import Tensor

from snugllm._config.model.spec import ModelSpec
from snugllm._models.blocks import Attention, Mlp, embedding_and_head
from snugllm._ops.batch import InputBatch
from snugllm._ops.interface import Ops
from snugllm._weights.reader import Weights


class Layer:
    def __init__(self, spec: ModelSpec, index: int, model: Weights, ops: Ops) -> None:
        weights = model.under(f"model.layers.{index}")
        self.input_norm = weights.read("input_layernorm.weight")
        self.attention = Attention(spec, index, model, ops)
        self.mlp_norm = weights.read("post_attention_layernorm.weight")
        self.mlp = Mlp(spec, weights.under("mlp"), ops)


class Llama:
    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        self.ops = ops
        self.eps = spec.norm_eps
        self.embedding, self.head = embedding_and_head(spec, weights, ops)
        self.layers = [Layer(spec, index, weights, ops) for index in range(len(spec.layers))]
        self.next_norms = [layer.input_norm for layer in self.layers[1:]]
        self.next_norms.append(weights.read("model.norm.weight"))
        self.last_writer = self.layers[spec.last_writer]

    def forward(self, batch: InputBatch) -> Tensor:
        ops, eps = self.ops, self.eps
        stream = self.embedding.embed(batch.token_ids)
        x = ops.norm(stream, self.layers[0].input_norm, eps)

        for layer, next_norm in zip(self.layers, self.next_norms, strict=True):
            q, kv = layer.attention.project(x)
            if (rows := batch.logit_rows) is not None and kv and layer is self.last_writer:
                layer.attention.store(batch, kv)
                if not len(rows):
                    return stream[:0]
                batch, stream, q, kv = batch.select(rows), stream[rows], q[rows], None
            attended = layer.attention.attend(batch, q, kv)
            stream, x = ops.add_norm(stream, attended, eps, next_norm=layer.mlp_norm)
            stream, x = ops.add_norm(stream, layer.mlp(x), eps, next_norm=next_norm)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)
