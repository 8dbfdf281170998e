"""Reads each layer's heads, window and rope from config.json."""

from snugllm._config.model.fields import Fields
from snugllm._config.model.rope import read_rope
from snugllm._config.model.spec import GEMMAS, Family, LayerSpec

_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_GEMMA4_ROPES = {
    _SLIDING: {"rope_theta": 10_000.0},
    _GLOBAL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.25},
}


def read_layers(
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
