"""Llama, and the families that differ from it only in their spec: Mistral, Qwen2, Qwen3 and Phi-3."""

from torch import Tensor

from snugllm._config.model.spec import ModelSpec
from snugllm._models.blocks import Attention, Mlp, Model
from snugllm._models.stream import PreNorm, Stream
from snugllm._ops.batch import InputBatch
from snugllm._weights.loader import Weights


class Llama(Model):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        super().__init__(spec, weights)
        self.layers = [Layer(spec, i, weights.under(f"model.layers.{i}")) for i in range(len(spec.layers))]

    def hidden_states(self, batch: InputBatch) -> Tensor:
        stream = Stream(self.ops, self.eps, batch, self.embedding(batch.token_ids))
        for layer in self.layers:
            layer(stream)
        return self.final_norm(stream)


class Layer:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self.input_norm = PreNorm(weights.read("input_layernorm.weight"))
        self.attention = Attention(spec, index, weights.under("self_attn"))
        self.mlp_norm = PreNorm(weights.read("post_attention_layernorm.weight"))
        self.mlp = Mlp(spec, weights.under("mlp"))

    def __call__(self, stream: Stream) -> None:
        stream += self.attention(self.input_norm(stream), stream)
        stream += self.mlp(self.mlp_norm(stream), stream.batch.adapters)
