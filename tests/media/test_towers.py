"""The towers in float16, and from an mmproj file."""

import math
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.gguf_files import convert, toy_vocabulary, write_gguf
from support.media_models import BOI, MARKERS, PATCH, SHAPES, VOCAB_SIZE
from support.random_models import random_config
from transformers import AutoModelForCausalLM

from snugllm._config.media import read_media_spec
from snugllm._config.options import EngineOptions
from snugllm._models.towers import Towers

CPU, HIDDEN_SIZE = torch.device("cpu"), 64
UNIFIED_NAMES = {
    "patch_dense": "v.patch_embd",
    "pos_embedding": "v.position_embd",
    **{name: f"v.patch_norm.{index}" for index, name in enumerate(("patch_ln1", "patch_ln2", "pos_norm"), 1)},
}


def spec_of(path):
    return read_media_spec(path, EngineOptions(str(path)))


def features(spec, weights, kind, dtype=torch.float32):
    towers = Towers(spec, HIDDEN_SIZE, weights, CPU, dtype)
    blank, places = towers.blank(kind, 6)
    values = np.random.default_rng(0).uniform(0, 255 if kind == "image" else 1, blank.shape)
    return towers(kind, (values.astype(blank.dtype), places))


@pytest.mark.parametrize("shape", SHAPES)
def test_float16_holds_activations_of_a_trained_model_s_size(models, tmp_path, shape):
    """The pooled features reach 80,000, as do their means. The 12B's first projection also passes 65,504."""
    tensors = load_file(models(shape).folder / "model.safetensors")
    for name, tensor in tensors.items():
        if re.search(r"vision_tower.*post_feedforward_layernorm", name):
            tensor *= 15_000
        elif name.endswith(("std_bias", "patch_dense.weight")):
            tensor *= 80_000
        elif name.endswith("std_scale"):
            tensor /= 80_000
    save_file(tensors, tmp_path / "model.safetensors")
    spec = spec_of(models(shape).folder)
    expected, found = (features(spec, tmp_path, "image", dtype) for dtype in (torch.float32, torch.float16))
    assert found.dtype is torch.float16
    assert (found - expected).norm() < 0.01 * expected.norm()


def as_projector(name, tensor):
    """What llama.cpp's converter makes of a tower's tensor."""
    if name.endswith(("patch_embedder.input_proj.weight", "patch_dense.weight")) or ".patch_ln1." in name:
        side = math.isqrt(tensor.shape[-1] // 3)
        tensor = tensor.view(*tensor.shape[:-1], side, side, 3).movedim(-1, -3)
        tensor = tensor if "input_proj" in name else tensor.flatten(-3)
    elif name.endswith("pos_embedding"):
        tensor = tensor.transpose(0, 1)
    elif name.endswith("per_dim_scale"):
        tensor = torch.nn.functional.softplus(tensor)
    elif "depthwise" in name:
        tensor = tensor[:, 0]
    name = re.sub(r"(per_dim_scale|_table|pos_embedding)$", r"\1.weight", name).replace(".linear.", ".")
    name = name.replace("model.audio_tower.", "conformer.").replace(
        "model.vision_tower.encoder.", "vision_model.model."
    )
    if unified := re.fullmatch(r"model\.vision_embedder\.(\w+)(\.\w+)", name):
        return UNIFIED_NAMES[unified[1]] + unified[2], tensor.numpy()
    suffixes = ".weight", ".bias", ".input_max", ".input_min", ".output_max", ".output_min"
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2).get_name(name, suffixes), tensor.numpy()


@pytest.mark.parametrize("shape", SHAPES)
def test_an_mmproj_file_beside_a_model_gives_the_same_features(models, tmp_path, shape):
    folder, unified = models(shape).folder, "u" * (shape == "12b")
    original = spec_of(folder)
    architecture, metadata, tensors = convert(
        AutoModelForCausalLM.from_config(random_config(f"gemma4-{shape}", vocab_size=VOCAB_SIZE))
    )
    path = write_gguf(
        tmp_path / "model.gguf", architecture, metadata | toy_vocabulary(VOCAB_SIZE, MARKERS), tensors
    )

    towers = {
        name: t
        for name, t in load_file(folder / "model.safetensors").items()
        if re.search("vision|audio", name)
    }
    described = {}
    for side in ("vision", "audio")[: len(original.modalities)]:
        own = {"projector_type": f"gemma4{unified}{side[0]}", "block_count": 1, "attention.head_count": 2}
        own |= {"projection_dim": HIDDEN_SIZE, "patch_size": PATCH}
        described |= {f"clip.{side}.{key}": value for key, value in own.items()}
    write_gguf(tmp_path / "mmproj-model.gguf", "clip", described | {"clip.vision.projection_dim": 99}, {})
    assert not spec_of(path).modalities  # that one is another model's
    write_gguf(tmp_path / "mmproj.gguf", "clip", described, dict(map(as_projector, towers, towers.values())))

    spec = spec_of(path)
    assert spec.modalities["image"].opener == BOI
    assert spec.modalities["image"].bidirectional == original.modalities["image"].bidirectional
    for kind in original.modalities:
        torch.testing.assert_close(features(spec, path, kind), features(original, folder, kind))
