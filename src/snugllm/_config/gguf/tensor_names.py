"""The checkpoint's name for each of a GGUF model's tensors."""

import re
from collections.abc import Iterator

from snugllm._config.gguf.header import StoredTensor

_TOP = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
_STACKS = {"altup_proj": "model.altup_projections", "altup_unembd_proj": "model.altup_unembed_projections"}
_LLAMA = {
    "attn_norm": "input_layernorm",
    **{f"attn_{side}": f"self_attn.{side}_proj" for side in ("q", "k", "v", "qkv")},
    **{f"attn_{side}_norm": f"self_attn.{side}_norm" for side in ("q", "k")},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{side}": f"mlp.{side}_proj" for side in ("gate", "up", "down")},
}
_GEMMA = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    **{f"ffn_{side}_exps": f"experts.{side}_proj" for side in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "altup_correct_coef": "altup.correction_coefs",
    "altup_correct_scale.weight": "altup.correct_output_scale",
    "altup_predict_coef": "altup.prediction_coefs",
    "altup_router": "altup.modality_router",
    "altup_router_norm": "altup.router_norm",
    "laurel_l": "laurel.linear_left",
    "laurel_r": "laurel.linear_right",
    "laurel_post_norm": "laurel.post_laurel_norm",
}
# By architecture, the names within a layer.
LAYER_NAMES = {
    **dict.fromkeys(("gemma4", "gemma4-assistant", "gemma3n"), _GEMMA),
    **dict.fromkeys(("llama", "qwen2", "qwen3"), _LLAMA),
    "phi3": _LLAMA | {"ffn_up": "mlp.gate_up_proj"},
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MAX_STACK = 64


def renamed(architecture: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """The checkpoint's tensors that this one holds. An unknown one keeps its name."""
    stack = _STACKS.get(tensor.name.removesuffix(".weight"))
    if stack and len(tensor.shape) == 3 and tensor.shape[0] <= _MAX_STACK:
        for index in range(tensor.shape[0]):
            yield f"{stack}.{index}.weight", part_of(tensor, index, 1)._replace(shape=tensor.shape[1:])
    elif layer := re.fullmatch(r"blk\.(\d+)\.(.+)", tensor.name):
        own = look_up(LAYER_NAMES[architecture], layer[2])
        yield f"model.layers.{layer[1]}.{own}" if own else tensor.name, tensor
    elif tensor.name not in ROPE_TENSORS:
        yield look_up(_TOP, tensor.name) or tensor.name, tensor


def look_up(names: dict[str, str], name: str) -> str | None:
    """A table lists either a whole name, or a module whose tensors keep their last names."""
    module, _, last = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{last}" if module in names else None)


def part_of(tensor: StoredTensor, first: int, count: int) -> StoredTensor:
    """A run along the first dim, which lies together in the file."""
    start = tensor.start + first * tensor.size // tensor.shape[0]
    return tensor._replace(shape=(count, *tensor.shape[1:]), start=start)
