"""Small random checkpoints of every family, saved by transformers, which is also their oracle."""

import copy

import torch
import transformers

VOCAB_SIZE = 256
WINDOW = 24

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _GLOBAL] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 30.0,
}
_K_EQ_V = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_KV_SHARED = _GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _SLIDING, _GLOBAL] * 2,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}

# name: (model type, config fields)
SHAPES = {
    "gemma4-e2b": (
        "gemma4_text",
        _KV_SHARED | {"num_kv_shared_layers": 3, "num_key_value_heads": 1, "use_double_wide_mlp": True},
    ),
    "gemma4-e4b": ("gemma4_text", _KV_SHARED | {"num_kv_shared_layers": 2}),
    "gemma4-12b": ("gemma4_unified_text", _K_EQ_V),
    "gemma4-26b": ("gemma4_text", _K_EQ_V | _EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4-31b": (
        "gemma4_text",
        _K_EQ_V
        | {"hidden_size_per_layer_input": 0, "num_key_value_heads": 4, "num_global_key_value_heads": 2},
    ),
    "gemma3n": (
        "gemma3n_text",
        {name: value for name, value in _KV_SHARED.items() if name != "global_head_dim"}
        | {
            "num_kv_shared_layers": 3,
            "intermediate_size": [256, 320] * 3,
            "activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0, 0.9, 0.0],
            "laurel_rank": 16,
        },
    ),
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 32}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": WINDOW}),
}


def random_config(shape, **overrides):
    model_type, fields = SHAPES[shape]
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | fields | overrides))


def save_random_model(folder, shape, *, seed=0, max_shard_size="1GB", **overrides):
    """Save a float32 model of one of `SHAPES`, with no tokenizer, and return it as transformers runs it."""
    config = random_config(shape, **overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomize(model, seed)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


@torch.no_grad()
def randomize(model, seed=0):
    """Leave no norm, scalar or bias at its neutral value, where misusing it would go unseen."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if "modality_router" in name:  # its input is divided by the hidden size
            tensor.normal_(std=tensor.shape[-1] ** 0.5 / 2, generator=generator)
        elif "_coefs" in name:  # larger ones multiply the streams, and their rounding errors, in every layer
            tensor.normal_(std=0.15, generator=generator)
        elif tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=generator)
        elif name.endswith("bias"):
            tensor.normal_(std=0.3, generator=generator)
        elif name.endswith("k_norm.weight"):
            # Gemma does not scale its scores, and a saturated softmax magnifies every rounding error.
            tensor.uniform_(0.1, 0.4, generator=generator).mul_(min(64 / len(tensor), 1))
        else:
            tensor.uniform_(0.5, 1.5, generator=generator)


@torch.no_grad()
def oracle_logits(model, token_ids):
    """transformers' logits after each token, with Gemma's cap applied."""
    return model(torch.tensor([list(token_ids)]), use_cache=False).logits[0]


def random_tokens(length, seed=0):
    return torch.randint(3, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
