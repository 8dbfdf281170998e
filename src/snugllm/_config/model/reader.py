"""Reads config.json into a ModelSpec. Absent fields take the defaults that transformers gives them."""

from dataclasses import replace
from pathlib import Path

from snugllm._config.model.fields import Fields
from snugllm._config.model.gemma_parts import with_gemma3n_parts, with_gemma4_parts
from snugllm._config.model.layer_specs import read_layers
from snugllm._config.model.model_types import family_of
from snugllm._config.model.quantization import read_quantization
from snugllm._config.model.spec import GEMMAS, Activation, DrafterSpec, ModelSpec
from snugllm._config.model_files import read_config

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_DTYPES = ("bfloat16", "float16", "float32")


def read_spec(
    folder: Path, max_model_len: int | None = None, quantization: str | None = None, as_drafter: bool = False
) -> ModelSpec:
    """The model in a folder. `max_model_len` matters only to LongRoPE, whose factors depend on it."""
    whole = read_config(folder)
    family, defaults = family_of(whole.text("model_type"), as_drafter)
    given = whole.section("text_config") if "text_config" in whole else whole
    # An explicit null overrides a default: that is how Mistral turns its window off.
    config = replace(given, values={**defaults, **given.values})

    layers, max_positions = read_layers(config, family, max_model_len)
    vocab_size = config.count("vocab_size")
    biased = family in (*GEMMAS, "llama", "qwen3") and config.flag("attention_bias")
    activation_field = "hidden_activation" if family in GEMMAS else "hidden_act"
    spec = ModelSpec(
        family=family,
        layers=layers,
        vocab_size=vocab_size,
        hidden_size=config.count("hidden_size"),
        max_positions=max_positions,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[config.choice(activation_field, tuple(_ACTIVATIONS), "silu")],
        tied_head=whole.flag("tie_word_embeddings", config.flag("tie_word_embeddings")),
        checkpoint_dtype=_read_dtype(whole, default=_read_dtype(config, default="float32")),
        bos_token_id=next((id_ for id_ in config.token_ids("bos_token_id") if 0 <= id_ < vocab_size), None),
        qkv_bias=biased or family == "qwen2",
        output_bias=biased,
        mlp_bias=family == "llama" and config.flag("mlp_bias"),
        qk_norm=family in (*GEMMAS, "qwen3"),
        quantization=read_quantization(folder, (whole, given), quantization),
    )
    if as_drafter:
        return replace(spec, drafter=_read_drafter(whole, vocab_size))
    if family == "gemma3n":
        return with_gemma3n_parts(spec, config)
    return with_gemma4_parts(spec, config) if family == "gemma4" else spec


def _read_drafter(config: Fields, vocab_size: int) -> DrafterSpec:
    target_size = config.count("backbone_hidden_size")
    if not config.flag("use_ordered_embeddings"):
        return DrafterSpec(target_size)
    top = config.count("centroid_intermediate_top_k", 32)
    centroids = config.count("num_centroids", 2048, least=top)
    if vocab_size % centroids:
        raise config.invalid("num_centroids", f"a divisor of the vocabulary of {vocab_size}")
    return DrafterSpec(target_size, centroids, top)


def _read_dtype(config: Fields, default: str) -> str:
    return config.choice("dtype" if "dtype" in config else "torch_dtype", _DTYPES, default)
