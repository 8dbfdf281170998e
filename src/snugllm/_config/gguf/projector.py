"""The mmproj file beside a Gemma 4 model, which holds its image and audio towers."""

import logging
import re
from functools import lru_cache
from typing import Any

from snugllm._config.gguf.header import Header, StoredTensor, damaged, read_header
from snugllm._config.gguf.model import MAX_LAYERS, GgufModel, beside
from snugllm._config.gguf.tensor_names import look_up
from snugllm._config.gguf.tokenizer import token_ids
from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_TYPES = {"vision": ("gemma4v", "gemma4uv"), "audio": ("gemma4a", "gemma4ua")}  # with a tower, and unified
_POOLING = 3  # the file does not hold it
_TOKENS = {
    **{"<|image>": "boi_token_id", "<|image|>": "image_token_id", "<image|>": "eoi_token_id"},
    **{"<|audio>": "boa_token_id", "<|audio|>": "audio_token_id", "<audio|>": "eoa_token_index"},
}
_SUBSAMPLING = "audio_tower.subsample_conv_projection"
_EMBEDDERS = {
    "mm.input_projection": "embed_vision.embedding_projection",
    "mm.a.input_projection": "embed_audio.embedding_projection",
}
_UNIFIED = _EMBEDDERS | {
    "v.patch_embd": "vision_embedder.patch_dense",
    "v.patch_norm.1": "vision_embedder.patch_ln1",
    "v.patch_norm.2": "vision_embedder.patch_ln2",
    "v.patch_norm.3": "vision_embedder.pos_norm",
    "v.position_embd.weight": "vision_embedder.pos_embedding",
}
_TOWERS = _EMBEDDERS | {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    **{f"a.conv1d.{index}": f"{_SUBSAMPLING}.layer{index}.conv" for index in (0, 1)},
    **{f"a.conv1d.{index}.norm": f"{_SUBSAMPLING}.layer{index}.norm" for index in (0, 1)},
    "a.input_projection": f"{_SUBSAMPLING}.input_proj_linear",
    "a.pre_encode.out": "audio_tower.output_proj",
}


def _clipped(linears: dict[str, str]) -> dict[str, str]:
    """Such a module holds the bounds of its inputs and outputs, and has its weight one level down."""
    return linears | {f"{theirs}.weight": f"{ours}.linear.weight" for theirs, ours in linears.items()}


_QKV = {f"attn_{side}": f"self_attn.{side}_proj" for side in "qkv"}
_VISION_LAYER = {
    **_clipped(_QKV | {"attn_out": "self_attn.o_proj"}),
    **_clipped({f"ffn_{side}": f"mlp.{side}_proj" for side in ("gate", "up", "down")}),
    **{f"attn_{side}_norm": f"self_attn.{side}_norm" for side in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_AUDIO_LAYER = {
    **_clipped(_QKV | {"attn_out": "self_attn.post"}),
    **_clipped({"conv_pw1": "lconv1d.linear_start", "conv_pw2": "lconv1d.linear_end"}),
    **_clipped({"ffn_up": "feed_forward1.ffw_layer_1", "ffn_down": "feed_forward1.ffw_layer_2"}),
    **_clipped({"ffn_up_1": "feed_forward2.ffw_layer_1", "ffn_down_1": "feed_forward2.ffw_layer_2"}),
    "ffn_norm": "feed_forward1.pre_layer_norm",
    "ffn_post_norm": "feed_forward1.post_layer_norm",
    "ffn_norm_1": "feed_forward2.pre_layer_norm",
    "ffn_post_norm_1": "feed_forward2.post_layer_norm",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "attn_k_rel": "self_attn.relative_k_proj",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "conv_norm": "lconv1d.pre_layer_norm",
    "norm_conv": "lconv1d.conv_norm",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "ln2": "norm_out",
}
_LAYERS = {"v": ("vision_tower.encoder.layers", _VISION_LAYER), "a": ("audio_tower.layers", _AUDIO_LAYER)}


def find_projector(model: GgufModel) -> Header | None:
    """A folder may hold several models' files, so the first one that fits this model is taken."""
    width = model.fields.count("embedding_length")
    for path in beside(model.path, "projector"):
        try:
            header = read_header(path)
        except ConfigError as error:
            _warn_of_unread(str(error))
            continue
        if {header.fields.values.get(f"clip.{side}.projection_dim") for side in _sides(header)} == {width}:
            return header
    return None


@lru_cache(maxsize=8)
def _warn_of_unread(fault: str) -> None:
    """Once, though every reader of the model's config looks for its towers."""
    logger.warning("Leaving out a file of towers. %s", fault)


def with_projector(model: GgufModel, text: Json) -> Json:
    """The config of the whole model, given that of its text model."""
    if (header := find_projector(model)) is None:
        return text
    sides = _sides(header)
    config: Json = {_TOKENS[name]: index for name, index in token_ids(model, tuple(_TOKENS)).items()}
    if is_unified(header):
        config["model_type"], readers = "gemma4_unified", {"vision": _unified_vision, "audio": _unified_audio}
    else:
        config["model_type"], readers = "gemma4", {"vision": _vision, "audio": _audio}
    config |= {f"{side}_config": readers[side](header) for side in sides}
    # The file does not say so, but only E2B and E4B, which have per-layer embeddings, see an image causally.
    spans = None if text["hidden_size_per_layer_input"] else "vision"
    return config | {"text_config": text | {"use_bidirectional_attention": spans}}


def is_unified(header: Header) -> bool:
    return any(_projector_type(header, side) == types[1] for side, types in _TYPES.items())


def tower_tensors(header: Header) -> dict[str, StoredTensor]:
    """Under the names of a multimodal checkpoint."""
    names, tensors = _UNIFIED if is_unified(header) else _TOWERS, {}
    for name, tensor in header.tensors.items():
        if layer := re.fullmatch(r"([va])\.blk\.(\d+)\.(.+)", name):
            prefix, own = _LAYERS[layer[1]]
            tensors[f"model.{prefix}.{layer[2]}.{look_up(own, layer[3]) or layer[3]}"] = tensor
        else:
            tensors[f"model.{look_up(names, name) or name}"] = tensor
    return tensors


def _projector_type(header: Header, side: str) -> object:
    return header.fields.values.get(f"clip.{side}.projector_type")


def _sides(header: Header) -> list[str]:
    return [side for side, types in _TYPES.items() if _projector_type(header, side) in types]


def _shape(header: Header, name: str, dims: int) -> tuple[int, ...]:
    if name not in header.tensors or len(header.tensors[name].shape) != dims:
        raise damaged(header.fields.file, f"it has no {dims}-dim tensor {name}")
    return header.tensors[name].shape


def _encoder(header: Header, side: str) -> Json:
    fields = header.fields
    if (layers := fields.count(f"clip.{side}.block_count")) > MAX_LAYERS:
        raise fields.invalid(f"clip.{side}.block_count", f"at most {MAX_LAYERS}")
    return {
        "num_hidden_layers": layers,
        "hidden_size": _shape(header, f"{side[0]}.blk.0.attn_q.weight", 2)[1],
        "num_attention_heads": fields.count(f"clip.{side}.attention.head_count"),
        "use_clipped_linears": f"{side[0]}.blk.0.attn_q.input_max" in header.tensors,
    }


def _vision(header: Header) -> Json:
    (head_dim,) = _shape(header, "v.blk.0.attn_q_norm.weight", 1)
    return _encoder(header, "vision") | {
        "head_dim": head_dim,
        "num_key_value_heads": _shape(header, "v.blk.0.attn_k.weight", 2)[0] // head_dim,
        "intermediate_size": _shape(header, "v.blk.0.ffn_up.weight", 2)[0],
        "patch_size": _shape(header, "v.patch_embd.weight", 4)[-1],
        "pooling_kernel_size": _POOLING,
        "position_embedding_size": _shape(header, "v.position_embd.weight", 3)[1],
        "standardize": "v.std_scale" in header.tensors,
    }


def _audio(header: Header) -> Json:
    return _encoder(header, "audio") | {
        "subsampling_conv_channels": [_shape(header, f"a.conv1d.{index}.weight", 4)[0] for index in (0, 1)],
        "conv_kernel_size": _shape(header, "a.blk.0.conv_dw.weight", 2)[1],
        "output_proj_dims": _shape(header, "a.pre_encode.out.weight", 2)[0],
    }


def _unified_vision(header: Header) -> Json:
    _, positions, width = _shape(header, "v.position_embd.weight", 3)
    return {
        "patch_size": header.fields.count("clip.vision.patch_size"),
        "pooling_kernel_size": _POOLING,
        "mm_embed_dim": width,
        "mm_posemb_size": positions,
        "output_proj_dims": _shape(header, "mm.input_projection.weight", 2)[1],
    }


def _unified_audio(header: Header) -> Json:
    return {"audio_embed_dim": _shape(header, "mm.a.input_projection.weight", 2)[1]}
