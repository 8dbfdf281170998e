"""A model's shape, with every quirk of config.json already resolved."""

from dataclasses import dataclass
from typing import Literal

from snugllm._config.model.schemes import Quantization

Activation = Literal["gelu_tanh", "silu"]
Family = Literal["gemma4", "gemma3n", "llama", "mistral", "qwen2", "qwen3", "phi3"]
GEMMAS = ("gemma4", "gemma3n")


@dataclass(frozen=True)
class RopeSpec:
    """Rotary embedding: dim i turns together with dim i + `pair_distance`, at `frequencies[i]`.

    Only the live pairs are listed. All other dims pass through unchanged.
    """

    frequencies: tuple[float, ...]
    pair_distance: int
    amplitude: float = 1.0  # multiplies cos and sin (YaRN, LongRoPE)

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer."""

    q_heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    score_scale: float
    mlp_width: int
    window: int | None = None  # counts the query itself
    k_eq_v: bool = False  # one projection serves as both K and V
    kv_source: int | None = None  # a KV-shared layer reads this layer's cache and writes none
    mlp_sparsity: float = 0.0  # the share of the gate's outputs that Gemma 3n cuts off


@dataclass(frozen=True)
class ExpertsSpec:
    """The routed experts that run beside each layer's dense MLP."""

    count: int
    per_token: int
    width: int


@dataclass(frozen=True)
class AltUpSpec:
    """Gemma 3n's residual streams."""

    streams: int
    active: int  # the one that attention and the MLP work on
    scales_output: bool


@dataclass(frozen=True)
class DrafterSpec:
    """What makes a Gemma 4 model a drafter."""

    target_size: int  # its target's hidden size
    centroids: int = 0  # the clusters that its head divides the vocabulary into; 0 for a dense head
    top_centroids: int = 0  # those whose tokens are scored


@dataclass(frozen=True)
class ModelSpec:
    """A whole text model."""

    family: Family
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_eps: float
    activation: Activation
    tied_head: bool
    checkpoint_dtype: str  # "bfloat16", "float16" or "float32"
    bos_token_id: int | None = None
    logit_cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: ExpertsSpec | None = None
    per_layer_dim: int = 0  # width of the per-layer embeddings; 0 where there are none
    per_layer_vocab_size: int = 0
    altup: AltUpSpec | None = None
    laurel_rank: int = 0  # of the branch beside Gemma 3n's attention
    quantization: Quantization | None = None
    drafter: DrafterSpec | None = None

    @property
    def shares_kv(self) -> bool:
        """Whether the last layers only read the cache."""
        return self.layers[-1].kv_source is not None

    @property
    def rounds_activations(self) -> bool:
        return (
            any(scheme.rounds_activations for scheme in self.quantization.schemes)
            if self.quantization
            else False
        )

    @property
    def last_writer(self) -> int:
        """The last layer that writes the cache. Past its write, only rows that need logits matter."""
        return max(index for index, layer in enumerate(self.layers) if layer.kv_source is None)
