"""The names and shapes that the loader expects, against those of the real checkpoints."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.exporters import FORMATS, export, save
from support.logits import worst_error
from support.model_driver import ModelDriver
from support.paths import shared
from support.random_models import randomize

from snugllm._config.model.reader import read_spec
from snugllm._config.model.size import parameter_count, weight_bytes
from snugllm._config.model.tensors import spare_tensors
from snugllm._errors import ConfigError
from snugllm._weights.contents import Contents
from snugllm._weights.files import Entry


def listed(file):
    rows = [line.split("\t") for line in shared(f"gemma4/tensors/{file}").read_text().splitlines()]
    return {
        name: Entry(Path(), dtype[0] if dtype else "BF16", tuple(json.loads(shape)))
        for name, *dtype, shape in rows
    }


def test_e2b_is_read_but_for_its_shared_layers_kv_tensors():
    spec = read_spec(shared("gemma4/configs/gemma-4-E2B-it"))
    entries = listed("gemma-4-E2B-it.text-tensors.tsv")
    assert entries.keys() - Contents(spec, entries).stored_names.values() == {
        f"model.language_model.layers.{layer}.self_attn.{name}.weight"
        for layer in range(15, 35)
        for name in ("k_proj", "v_proj", "k_norm")
    }


def test_12b_is_read_but_for_its_image_and_audio_parts():
    spec = read_spec(shared("gemma4/configs/gemma-4-12B-it"))
    entries = listed("gemma-4-12B-it.tensors.rebuilt.tsv")
    text = {name for name in entries if name.startswith("model.language_model.")}
    assert set(Contents(spec, entries).stored_names.values()) == text
    assert parameter_count(spec) == sum(math.prod(entries[name].shape) for name in text)


def test_the_12b_qat_export_is_read_and_sized():
    spec = read_spec(shared("gemma4/configs/gemma-4-12B-it-qat-w4a16-ct"))
    entries = listed("gemma-4-12B-it-qat-w4a16-ct.tensors.rebuilt.tsv")
    text = {
        name for name in entries if name.startswith("model.language_model.") and "weight_shape" not in name
    }
    assert set(Contents(spec, entries).stored_names.values()) == text
    sizes = (math.prod(entries[name].shape) * {"BF16": 2, "I32": 4}[entries[name].dtype] for name in text)
    assert weight_bytes(spec, 2) == sum(sizes)


SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "global_head_dim": 32, "vocab_size": 256}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("gemma-4-E2B-it", "gemma-4-E2B-it.text-tensors.tsv"),
        ("gemma-4-12B-it", "gemma-4-12B-it.tensors.rebuilt.tsv"),
        ("gemma-4-12B-it-qat-w4a16-ct", "gemma-4-12B-it-qat-w4a16-ct.tensors.rebuilt.tsv"),
        ("gemma-4-E2B-it-qat-w4a16-ct", None),
        ("nvidia-Gemma-4-31B-IT-NVFP4", None),
        ("nvidia-Gemma-4-26B-A4B-NVFP4", None),
    ],
)
def test_a_narrow_copy_of_a_published_checkpoint(tmp_path, name, file):
    """It has the published config but for its widths, and exactly the listed tensors if there is a list."""
    config = json.loads(shared(f"gemma4/configs/{name}/config.json").read_text())
    text = config["text_config"]
    text |= SMALL | {"vocab_size_per_layer_input": 256}
    if text.get("hidden_size_per_layer_input"):
        text["hidden_size_per_layer_input"] = 32
    if text.get("enable_moe_block"):
        text |= {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**text))
    randomize(model)
    model.save_pretrained(tmp_path / "plain")

    def choose(module):
        if "NVFP4" in name:
            quantized = ".experts." if "26B" in name else ".mlp."
            return FORMATS["modelopt-nvfp4"] if quantized in module else None
        return FORMATS["w4a16"] if "w4a16" in name and "embed_tokens" not in module else None

    oracle = export(tmp_path / "plain", tmp_path / "text", FORMATS["w4a16"], choose=choose)
    own = load_file(tmp_path / "text/model.safetensors")
    tensors = {key.replace("model.", "model.language_model.", 1): value for key, value in own.items()}
    if file:
        shapes = spare_tensors(read_spec(tmp_path / "plain"))
        for key in listed(file).keys() - tensors.keys():
            tensors[key] = torch.full(shapes.get(key.replace("language_model.", ""), (1,)), torch.nan)
        assert tensors.keys() == listed(file).keys()
    elif "E2B" in name:
        assert "model.per_layer_model_projection.weight_packed" in own
        assert not any(key.startswith("model.layers.15.self_attn.k_") for key in own)
    save(tmp_path, tensors, config, config.get("quantization_config"))
    assert worst_error(ModelDriver(tmp_path), oracle) < 2e-3  # these are deep


def test_packed_weights_under_a_plain_config_are_named():
    spec = read_spec(shared("gemma4/configs/gemma-4-12B-it"))
    with pytest.raises(ConfigError, match=r"lacks .*q_proj\.weight \(and 327 more\) .* unexpected .*weight_"):
        Contents(spec, listed("gemma-4-12B-it-qat-w4a16-ct.tensors.rebuilt.tsv"))


@pytest.mark.parametrize(
    "name",
    [
        "gemma-4-E4B-it",
        "gemma-4-26B-A4B-it",
        "gemma-4-31B-it",
        "gemma-3n-E2B-it",
        "Phi-3-mini-4k-instruct",
        "Qwen2.5-1.5B-Instruct",
    ],
)
def test_the_others_match_transformers_at_full_size(name):
    folder = shared(f"gemma4/configs/{name}")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False).state_dict()
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    entries = {name: Entry(Path(), "BF16", tuple(tensor.shape)) for name, tensor in state.items()}
    assert set(Contents(read_spec(folder), entries).stored_names.values()) == set(state)
