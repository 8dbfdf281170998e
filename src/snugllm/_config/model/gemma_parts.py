"""Reads what only Gemma has: shared caches, per-layer inputs, experts, AltUp and the cap on logits."""

from dataclasses import replace

from snugllm._config.model.fields import Fields
from snugllm._config.model.spec import AltUpSpec, ExpertsSpec, LayerSpec, ModelSpec


def with_gemma4_parts(spec: ModelSpec, config: Fields) -> ModelSpec:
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


def with_gemma3n_parts(spec: ModelSpec, config: Fields) -> ModelSpec:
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
