"""Reads config.json into a ModelSpec. Absent fields take the defaults that transformers gives them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from snugllm._config.model.fields import Fields
from snugllm._config.model.quantization import read_quantization
from snugllm._config.model.rope import read_rope
from snugllm._config.model.spec import (
    GEMMAS,
    Activation,
    AltUpSpec,
    DrafterSpec,
    ExpertsSpec,
    Family,
    LayerSpec,
    ModelSpec,
)
from snugllm._config.model_files import read_config
from snugllm._errors import ConfigError

_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_GEMMA4 = {
    "bos_token_id": 2,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 4,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_UNIFIED = _GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
}
_GEMMA3N = _GEMMA4 | {
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 15,
}
_QWEN = {
    "max_position_embeddings": 32_768,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
_LLAMA = {"bos_token_id": 1, "max_position_embeddings": 2048}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_PHI3 = _LLAMA | {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_MODEL_TYPES: dict[str, tuple[Family, dict[str, Any]]] = {
    "gemma4": ("gemma4", _GEMMA4),
    "gemma4_text": ("gemma4", _GEMMA4),
    "gemma4_unified": ("gemma4", _UNIFIED),
    "gemma4_unified_text": ("gemma4", _UNIFIED),
    "gemma3n": ("gemma3n", _GEMMA3N),
    "gemma3n_text": ("gemma3n", _GEMMA3N),
    "llama": ("llama", _LLAMA),
    "mistral": ("mistral", _MISTRAL),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", _QWEN | {"head_dim": 128}),
    "phi3": ("phi3", _PHI3),
}
_DRAFTER_TYPES: dict[str, tuple[Family, dict[str, Any]]] = {
    "gemma4_assistant": ("gemma4", _GEMMA4),
    "gemma4_unified_assistant": ("gemma4", _UNIFIED),
}
_GEMMA4_ROPES = {
    _SLIDING: {"rope_theta": 10_000.0},
    _GLOBAL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.25},
}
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
    family, defaults = _family_of(whole.text("model_type"), as_drafter)
    given = whole.section("text_config") if "text_config" in whole else whole
    # An explicit null overrides a default: that is how Mistral turns its window off.
    config = replace(given, values={**defaults, **given.values})

    layers, max_positions = _read_layers(config, family, max_model_len)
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
        return _with_gemma3n_parts(spec, config)
    return _with_gemma4_parts(spec, config) if family == "gemma4" else spec


def _family_of(model_type: str, as_drafter: bool) -> tuple[Family, dict[str, Any]]:
    known = _DRAFTER_TYPES if as_drafter else _MODEL_TYPES
    if model_type in known:
        return known[model_type]
    remedy = "Use Gemma 4, Gemma 3n, Llama, Mistral, Qwen2, Qwen3 or Phi-3."
    if as_drafter:
        remedy = 'As a drafter, use a Gemma 4 model whose name ends in "-assistant", or the method ngram.'
    elif model_type in _DRAFTER_TYPES:
        remedy = "It is an assistant drafter: serve its Gemma 4 model, and name this in speculative_config."
    raise ConfigError(f"Model type {model_type!r} is not supported. {remedy}")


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


def _read_layers(
    config: Fields, family: Family, max_model_len: int | None
) -> tuple[tuple[LayerSpec, ...], int]:
    """Every layer, and the most positions that all their ropes serve."""
    kinds = _layer_kinds(config, family)
    layers, lengths = [], []
    for index, kind in enumerate(kinds):
        own = _gemma4_layer_config(config, index, kind) if family == "gemma4" else config
        if family == "gemma3n" and isinstance(own.values.get("intermediate_size"), list):
            own = own.overlaid({"intermediate_size": own.counts("intermediate_size", len(kinds))[index]})
        q_heads = own.count("num_attention_heads")
        kv_heads = own.count("num_key_value_heads", q_heads)
        if q_heads % kv_heads:
            raise own.invalid("num_key_value_heads", f"a divisor of the {q_heads} query heads")
        head_dim = own.count("head_dim", own.count("hidden_size") // q_heads)
        rope, length = read_rope(
            _rope_fields(config, family, kind), head_dim, own.count("max_position_embeddings"), max_model_len
        )
        lengths.append(length)
        layers.append(
            LayerSpec(
                q_heads=q_heads,
                kv_heads=kv_heads,
                head_dim=head_dim,
                rope=rope,
                score_scale=1.0 if family in GEMMAS else head_dim**-0.5,
                mlp_width=own.count("intermediate_size"),
                window=own.count("sliding_window") if kind == _SLIDING else None,
                k_eq_v=family == "gemma4" and kind == _GLOBAL and own.flag("attention_k_eq_v"),
            )
        )
    return tuple(layers), min(lengths)


def _layer_kinds(config: Fields, family: Family) -> list[str]:
    count = config.count("num_hidden_layers")
    qwen = family in ("qwen2", "qwen3")
    windowed = family != "llama" and "sliding_window" in config
    if family not in GEMMAS and (not windowed or (qwen and not config.flag("use_sliding_window"))):
        return [_GLOBAL] * count

    kinds = config.values.get("layer_types")
    if kinds is None and family in GEMMAS:
        period = 6 if family == "gemma4" else 5
        kinds = [_GLOBAL if (index + 1) % period == 0 else _SLIDING for index in range(count)]
    elif kinds is None:
        first_sliding = config.count("max_window_layers", least=0) if qwen else 0
        kinds = [_GLOBAL if index < first_sliding else _SLIDING for index in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in (_SLIDING, _GLOBAL) for k in kinds):
        raise config.invalid("layer_types", f"a list of {count} entries, each {_SLIDING} or {_GLOBAL}")
    # Gemma 4's last layer is global whatever the list says.
    return [*kinds[:-1], _GLOBAL] if family == "gemma4" else kinds


def _rope_fields(config: Fields, family: Family, kind: str) -> Fields:
    """Gather what older configs spread over the top level and `rope_scaling`."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    if family == "gemma4":
        return (rope if rope.values else rope.overlaid(_GEMMA4_ROPES)).section(kind)
    if family == "gemma3n":
        own = config.section("rope_parameters").section(kind)
        field, base = ("rope_theta", 1e6) if kind == _GLOBAL else ("rope_local_base_freq", 1e4)
        own = own.overlaid(config.section("rope_scaling").values if kind == _GLOBAL else {})
        return own.overlaid({"rope_theta": own.number("rope_theta", config.number(field, base))})
    if kind in rope:
        rope = rope.section(kind)
    scheme = rope.text("rope_type", rope.text("type", "default"))
    if family == "phi3" and scheme in ("su", "yarn"):  # LongRoPE's names in early Phi-3 releases
        scheme = "longrope"
    gathered = {
        "rope_type": scheme,
        "rope_theta": rope.number("rope_theta", config.number("rope_theta", 10_000.0)),
    }
    for name, top_level_wins in (
        ("partial_rotary_factor", False),
        ("original_max_position_embeddings", True),
    ):
        if name in config and (top_level_wins or name not in rope):
            gathered[name] = config.values[name]
    return rope.overlaid(gathered)


def _gemma4_layer_config(config: Fields, index: int, kind: str) -> Fields:
    """Published configs have `global_*` fields. transformers saves them as overrides by layer number."""
    if "per_layer_config" in config:
        overrides = config.section("per_layer_config")
        if not all(key.isdecimal() for key in overrides.values):
            raise config.invalid("per_layer_config", "keyed by layer number")
        keys = [key for key in overrides.values if int(key) == index]
        return config.overlaid(overrides.section(keys[0]).values) if keys else config
    if kind == _SLIDING:
        return config
    own = {"head_dim": config.count("global_head_dim", 512)}
    if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
        own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config.overlaid(own)


def _with_gemma4_parts(spec: ModelSpec, config: Fields) -> ModelSpec:
    if config.values.get("use_bidirectional_attention") == "all":
        raise config.invalid(
            "use_bidirectional_attention", 'null or "vision", as only causal models generate'
        )
    if spec.rounds_activations and config.flag("enable_moe_block"):
        raise config.invalid(
            "enable_moe_block", "false, as experts cannot take a mobile checkpoint's rounding"
        )
    per_layer_dim = config.count("hidden_size_per_layer_input", 0, least=0)
    per_layer_vocab_size = 0
    if per_layer_dim:
        per_layer_vocab_size = config.count("vocab_size_per_layer_input", 262_144, least=spec.vocab_size)
    return replace(
        spec,
        layers=_share_caches(spec.layers, config),
        logit_cap=_read_logit_cap(config),
        experts=_read_experts(config) if config.flag("enable_moe_block") else None,
        per_layer_dim=per_layer_dim,
        per_layer_vocab_size=per_layer_vocab_size,
    )


def _with_gemma3n_parts(spec: ModelSpec, config: Fields) -> ModelSpec:
    count = len(spec.layers)
    sparsities = config.values.get("activation_sparsity_pattern")
    if sparsities is None:
        sparsities = [0.95 if index < 10 < count else 0 for index in range(count)]
    shares = isinstance(sparsities, list) and all(type(s) in (int, float) and 0 <= s < 1 for s in sparsities)
    if not shares or len(sparsities) != count:
        raise config.invalid("activation_sparsity_pattern", f"a list of {count} shares, each below 1")
    layers = tuple(replace(layer, mlp_sparsity=s) for layer, s in zip(spec.layers, sparsities, strict=True))
    active = config.count("altup_active_idx", 0, least=0)
    streams = config.count("altup_num_inputs", 4, least=active + 1)
    return replace(
        spec,
        layers=_share_caches(layers, config),
        logit_cap=_read_logit_cap(config),
        per_layer_dim=config.count("hidden_size_per_layer_input"),
        per_layer_vocab_size=config.count("vocab_size_per_layer_input", 262_144),
        altup=AltUpSpec(streams, active, config.flag("altup_correct_scale", True)),
        laurel_rank=config.count("laurel_rank", 64),
    )


def _read_logit_cap(config: Fields) -> float | None:
    return config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None


def _share_caches(layers: tuple[LayerSpec, ...], config: Fields) -> tuple[LayerSpec, ...]:
    """The last few layers read the cache of the last earlier layer of their own kind."""
    writers = max(len(layers) - config.count("num_kv_shared_layers", 0, least=0), 0)
    sources = {layer.window: index for index, layer in enumerate(layers[:writers])}
    widening = 2 if config.flag("use_double_wide_mlp") else 1
    readers = []
    for layer in layers[writers:]:
        source = sources.get(layer.window)
        if source is None or (layers[source].kv_heads, layers[source].rope) != (layer.kv_heads, layer.rope):
            raise config.invalid(
                "num_kv_shared_layers", "small enough to leave a layer of each kind unshared"
            )
        readers.append(replace(layer, kv_source=source, mlp_width=widening * layer.mlp_width))
    return (*layers[:writers], *readers)


def _read_experts(config: Fields) -> ExpertsSpec:
    per_token = config.count("top_k_experts")
    width = config.count("moe_intermediate_size", config.values.get("expert_intermediate_size"))
    return ExpertsSpec(config.count("num_experts", least=per_token), per_token, width)
