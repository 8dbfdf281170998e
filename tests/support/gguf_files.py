"""Writes GGUF files with the `gguf` package, as llama.cpp's converter lays them out."""

import math
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from support.toy import BOS, EOS, SPECIAL_TOKENS, TEMPLATE

# Where a block keeps its float16 scales, if not in its first two bytes alone.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)} | dict.fromkeys(
    ("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)
)
_ARCHITECTURES = {"gemma4_text": "gemma4", "gemma4_unified_text": "gemma4", "gemma3n_text": "gemma3n"}
_OWN_NAMES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def random_blocks(kind, shape, seed=0):
    """The rows' bytes, and the weights that they stand for, whose spread suits a matrix of this shape."""
    rng = np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (math.prod(shape) // weights, size), np.uint8)
    signs = rng.choice([-1, 1], len(blocks))
    scales = {at: signs * rng.uniform(0.5, 1.5, len(blocks)) for at in _SCALES_AT.get(kind, (0,))}
    factor = 1
    for _ in range(2):
        for at, values in scales.items():
            blocks[:, at : at + 2] = (values * factor).astype(np.float16)[:, None].view(np.uint8)
        plain = gguf.quants.dequantize(blocks, Type[kind]).reshape(shape)
        factor = shape[-1] ** -0.5 / plain.std()
    return blocks.reshape(*shape[:-1], -1), torch.from_numpy(plain)


def write_gguf(path, architecture, metadata, tensors, **options):
    """A tensor is an array, or its bytes and the name of their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def toy_vocabulary(size, extra=()):
    tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *extra]
    types = [3] * len(SPECIAL_TOKENS) + [6] * 256 + [3] * len(extra)
    spare = ["a", "b", "ab", *(f"<unused{index}>" for index in range(size))]
    values = {
        "model": "gemma4",
        "tokens": (tokens + spare)[:size],
        "token_type": (types + [1] * size)[:size],
        "merges": ["a b"],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "padding_token_id": 0,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }


@torch.no_grad()
def convert(model, type_of=lambda name, shape: None):
    """The arguments of `write_gguf` for a transformers model.

    Where `type_of` names a type for a matrix, it gets random blocks, and the model gets their values.
    """
    config = model.config.get_text_config()
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type.replace("mistral", "llama"))
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    metadata, tensors = _shape(model, architecture)
    for seed, (name, tensor) in enumerate(model.state_dict().items()):
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if stack := re.fullmatch(r"(model\.altup\w*_projections)\.\d\.weight", name):
            stacked = torch.stack([linear.weight for linear in model.get_submodule(stack[1])])
            tensors[f"{names.get_name(stack[1])}.weight"] = stacked.numpy()
            continue
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        if name.startswith(("pre_projection", "post_projection")):
            own = f"nextn.{name}"
        elif layer and layer[2] in _OWN_NAMES:
            own = f"blk.{layer[1]}.{_OWN_NAMES[layer[2]]}"
        else:
            own = names.get_name(re.sub(r"(?<!\.weight)(?<!\.bias)$", ".weight", name), (".weight", ".bias"))
        data, kind = tensor.numpy(), tensor.ndim > 1 and type_of(own, tensor.shape)
        if kind:
            data, values = random_blocks(kind, tuple(tensor.shape), seed)
            tensor.copy_(values)
        if architecture == "llama" and re.search(r"attn_[qk]\.", own):
            halves = data.reshape(-1, 2, metadata["attention.key_length"] // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        tensors[own] = (data, kind) if kind else data
    if hasattr(model, "pre_projection"):
        architecture, metadata["embedding_length_out"] = "gemma4-assistant", model.config.backbone_hidden_size
    return architecture, {f"{architecture}.{key}": value for key, value in metadata.items()}, tensors


def _shape(model, architecture):
    config, layers = model.config.get_text_config(), model.model.layers
    state = config.to_dict()
    heads = config.num_attention_heads
    dims = [layer.self_attn.head_dim for layer in layers]
    metadata = {
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": [layer.mlp.down_proj.in_features for layer in layers],
        "attention.head_count": heads,
        "attention.head_count_kv": [heads // layer.self_attn.num_key_value_groups for layer in layers],
        "attention.key_length": dims[-1],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    if not architecture.startswith("gemma"):
        base = config.rope_parameters["rope_theta"]
        metadata |= {
            "rope.freq_base": float(base),
            "attention.sliding_window": state.get("sliding_window") or 0,
        }
        if config.rope_parameters["rope_type"] != "llama3":
            return metadata, {}
        plain = base ** -(torch.arange(0, dims[0], 2) / dims[0])
        return metadata, {"rope_freqs.weight": (plain / model.model.rotary_emb.inv_freq).numpy()}

    metadata |= {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.key_length_swa": dims[0],
        "embedding_length_per_layer_input": state.get("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.freq_base": 1e6,
    }
    if architecture == "gemma3n":
        shares = torch.tensor(config.activation_sparsity_pattern)
        return metadata | {"activation_sparsity_scale": torch.special.ndtri(shares).tolist()}, {}
    if state.get("enable_moe_block"):
        metadata |= {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
        metadata["expert_feed_forward_length"] = config.moe_intermediate_size
    divisors = np.where(np.arange(dims[-1] // 2) < dims[-1] // 8, 1, 1e30).astype(np.float32)
    return metadata, {"rope_freqs.weight": divisors}
