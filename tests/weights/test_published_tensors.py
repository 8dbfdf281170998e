"""The names and shapes that the loader expects, against those of the real checkpoints."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from support.paths import shared

from snugllm._errors import ConfigError
from snugllm._spec.reader import read_spec
from snugllm._spec.size import parameter_count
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
