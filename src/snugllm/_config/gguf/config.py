"""The config.json and generation_config.json that a GGUF model's metadata and tensors amount to."""

from statistics import NormalDist
from typing import Any

from snugllm._config.gguf.header import damaged
from snugllm._config.gguf.model import MAX_HEAD_DIM, GgufModel
from snugllm._config.gguf.projector import with_projector
from snugllm._config.gguf.tokenizer import end_ids
from snugllm._config.model.fields import Fields

Json = dict[str, Any]

_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_STILL = 1e20  # a pair whose frequency is divided by more than this does not turn
_YARN = {"attention_factor": "yarn_attn_factor", "truncate": "yarn_truncate"} | {
    name: f"yarn_{name}" for name in ("beta_fast", "beta_slow")
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def model_config(model: GgufModel) -> Json:
    whole = {"quantization_config": _quantization(model), "dtype": _dtype(model)}
    if model.architecture == "gemma4":
        return with_projector(model, _common(model) | _gemma4(model)) | whole
    if model.architecture == "gemma4-assistant":
        return _assistant(model) | whole
    return _common(model) | (_gemma3n(model) if model.architecture == "gemma3n" else _llama(model)) | whole


def generation_config(model: GgufModel) -> Json:
    header, suppressed = model.header, "tokenizer.ggml.suppress_tokens"
    config = {ours: header.fields.values.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    return config | {
        "eos_token_id": end_ids(model),
        "suppress_tokens": header.arrays[suppressed].items() if suppressed in header.arrays else None,
    }


def _quantization(model: GgufModel) -> Json:
    types: dict[str, list[str]] = {}
    tensors = model.tensors()
    for name, tensor in tensors.items():
        if ".experts.gate_proj." in name:  # the loader joins it with its up projection, if they are alike
            up = tensors.get(name.replace("gate_proj", "up_proj"))
            name = name.replace("gate_proj", "gate_up_proj") if up and up.type == tensor.type else name
        if tensor.type.quantized and name != tensor.name:  # an unknown tensor is refused at load
            types.setdefault(tensor.type.name, []).append(name.removesuffix(".weight"))
    return {"quant_method": "gguf", "types": types}


def _dtype(model: GgufModel) -> str:
    """The file does not say what its model was trained in. Gemma was trained in bfloat16."""
    types = {tensor.type.name for tensor in model.stored.values()}
    return "float16" if types == {"F16", "F32"} and not model.architecture.startswith("gemma") else "bfloat16"


def _common(model: GgufModel) -> Json:
    fields, heads = model.fields, model.by_layer("attention.head_count")[0]
    return {
        "vocab_size": model.shape("token_embd.weight", 2)[0],
        "tie_word_embeddings": "output.weight" not in model.stored,
        "num_hidden_layers": model.layers,
        "hidden_size": fields.count("embedding_length"),
        "intermediate_size": model.by_layer("feed_forward_length")[0],
        "num_attention_heads": heads,
        "num_key_value_heads": model.by_layer("attention.head_count_kv", heads)[0],
        "head_dim": model.head_dim,
        "max_position_embeddings": fields.count("context_length"),
        "rms_norm_eps": fields.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_output.bias" in model.stored,
        "bos_token_id": model.header.fields.values.get("tokenizer.ggml.bos_token_id"),
        "pad_token_id": model.header.fields.values.get("tokenizer.ggml.padding_token_id"),
    }


def _llama(model: GgufModel) -> Json:
    """And the families that are built like it. Mistral's files name this architecture too."""
    if model.fields.count("expert_count", 0, least=0):
        raise model.fields.invalid("expert_count", "0, as only Gemma 4 is served with experts")
    window = model.fields.count("attention.sliding_window", 0, least=0)
    return {
        "model_type": model.architecture,
        "mlp_bias": "blk.0.ffn_down.bias" in model.stored,
        "sliding_window": window if window and model.architecture == "phi3" else None,
        "original_max_position_embeddings": None,
        "rope_parameters": _rope(model),
    }


def _rope(model: GgufModel) -> Json:
    fields = model.fields
    turned = model.bounded("rope.dimension_count", model.head_dim, model.head_dim)
    rope: Json = {
        "rope_theta": fields.number("rope.freq_base", 10_000.0),
        "partial_rotary_factor": min((turned + 0.5) / model.head_dim, 1),  # it is multiplied and rounded down
        "original_max_position_embeddings": fields.values.get("rope.scaling.original_context_length"),
    }
    if "rope_factors_long.weight" in model.stored:
        rope |= {"rope_type": "longrope", "attention_factor": fields.values.get("rope.scaling.attn_factor")}
        for length in "long", "short":
            rope[f"{length}_factor"] = model.factors(f"rope_factors_{length}.weight", turned // 2)
    elif "rope_freqs.weight" in model.stored:
        # Llama 3's scaling comes as a divisor for each pair, which is LongRoPE with one set of factors.
        factors = model.factors("rope_freqs.weight", turned // 2)
        rope |= {"rope_type": "longrope", "long_factor": factors, "short_factor": factors}
        rope |= {"attention_factor": 1, "original_max_position_embeddings": None}
    elif (scheme := fields.choice("rope.scaling.type", ("none", "linear", "yarn"), "none")) != "none":
        rope |= {"rope_type": scheme, "factor": fields.number("rope.scaling.factor")}
        rope |= {ours: fields.values.get(f"rope.scaling.{key}") for ours, key in _YARN.items()}
    return rope


def _gemma(model: GgufModel) -> Json:
    """What Gemma 3n and Gemma 4 have alike."""
    fields = model.fields
    sliding = model.header.items(f"{model.architecture}.attention.sliding_window_pattern", bool, model.layers)
    config = {
        "layer_types": [_SLIDING if slides else _GLOBAL for slides in sliding],
        "sliding_window": fields.count("attention.sliding_window"),
        "num_kv_shared_layers": _shared_layers(fields),
        "hidden_size_per_layer_input": fields.count("embedding_length_per_layer_input", 0, least=0),
    }
    if "final_logit_softcapping" in fields:
        config["final_logit_softcapping"] = fields.number("final_logit_softcapping")
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = model.shape("per_layer_token_embd.weight", 2)[0]
    return config


def _shared_layers(fields: Fields) -> int:
    key = "attention.shared_kv_layers"
    if isinstance(value := fields.values.get(key), float) and value.is_integer():  # in Gemma 3n's first files
        fields = fields.overlaid({key: int(value)})
    return fields.count(key, 0, least=0)


def _gemma4(model: GgufModel) -> Json:
    fields, config = model.fields, _gemma(model)
    sliding_dim = model.bounded("attention.key_length_swa", MAX_HEAD_DIM)
    by_layer = zip(
        config["layer_types"],
        model.by_layer("attention.head_count"),
        model.by_layer("attention.head_count_kv"),
        model.by_layer("feed_forward_length"),
        strict=True,
    )
    config["per_layer_config"] = {
        str(index): {
            "head_dim": sliding_dim if kind == _SLIDING else model.head_dim,
            "num_attention_heads": q_heads,
            "num_key_value_heads": kv_heads,
            "intermediate_size": width,
        }
        for index, (kind, q_heads, kv_heads, width) in enumerate(by_layer)
    }
    if experts := fields.count("expert_count", 0, least=0):
        config |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": fields.count("expert_used_count"),
            "moe_intermediate_size": fields.count("expert_feed_forward_length"),
        }
    keyed = (f"blk.{index}" for index in range(model.layers) if f"blk.{index}.attn_k.weight" in model.stored)
    return config | {
        "model_type": "gemma4_text",
        "attention_k_eq_v": any(f"{layer}.attn_v.weight" not in model.stored for layer in keyed),
        "rope_parameters": {
            _SLIDING: {"rope_theta": fields.number("rope.freq_base_swa", 10_000.0)},
            _GLOBAL: _proportional_rope(model),
        },
    }


def _proportional_rope(model: GgufModel) -> Json:
    divisors = model.factors("rope_freqs.weight", model.head_dim // 2)
    turning = sum(divisor < _STILL for divisor in divisors)
    if set(divisors[:turning]) != {1}:
        raise damaged(model.path, "its rope_freqs.weight does not describe Gemma 4's rope")
    return {
        "rope_type": "proportional",
        "rope_theta": model.fields.number("rope.freq_base"),
        "partial_rotary_factor": turning / len(divisors),
    }


def _assistant(model: GgufModel) -> Json:
    """The converter drops the centroid head, so the drafter scores the whole vocabulary."""
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": model.fields.count("embedding_length_out"),
        "use_ordered_embeddings": False,
        "text_config": _common(model) | _gemma4(model),
    }


def _gemma3n(model: GgufModel) -> Json:
    fields = model.fields
    cutoffs = model.header.items("gemma3n.activation_sparsity_scale", float, model.layers)
    return _gemma(model) | {
        "model_type": "gemma3n_text",
        "intermediate_size": model.by_layer("feed_forward_length"),
        "rope_theta": fields.number("rope.freq_base", 1e6),
        "rope_local_base_freq": fields.number("rope.freq_base_swa", 1e4),
        "activation_sparsity_pattern": [round(NormalDist().cdf(cutoff), 6) for cutoff in cutoffs],
        "altup_active_idx": fields.count("altup.active_idx", 0, least=0),
        "altup_num_inputs": model.shape("altup_proj.weight", 3)[0] + 1,
        "laurel_rank": model.shape("blk.0.laurel_l.weight", 2)[0],
    }
