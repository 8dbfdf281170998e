"""Each `model_type` that is served: its family, and the defaults that transformers gives it."""

from typing import Any

from snugllm._config.model.spec import Family
from snugllm._errors import ConfigError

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


def family_of(model_type: str, as_drafter: bool) -> tuple[Family, dict[str, Any]]:
    known = _DRAFTER_TYPES if as_drafter else _MODEL_TYPES
    if model_type in known:
        return known[model_type]
    remedy = "Use Gemma 4, Gemma 3n, Llama, Mistral, Qwen2, Qwen3 or Phi-3."
    if as_drafter:
        remedy = 'As a drafter, use a Gemma 4 model whose name ends in "-assistant", or the method ngram.'
    elif model_type in _DRAFTER_TYPES:
        remedy = "It is an assistant drafter: serve its Gemma 4 model, and name this in speculative_config."
    raise ConfigError(f"Model type {model_type!r} is not supported. {remedy}")
