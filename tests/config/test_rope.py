"""Frequencies at real models' settings, where an error in the last bits shows at long positions."""

import json

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from snugllm._config.model.reader import read_spec

BASE = {
    "model_type": "llama",
    "vocab_size": 40_000,
    "hidden_size": 512,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 500_000.0,
}
ORIGINAL = {"original_max_position_embeddings": 8192}
YARN = ORIGINAL | {"type": "yarn", "factor": 8.0}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1 + i / 30 for i in range(48)], "long_factor": [1 + i / 3 for i in range(48)]}
PHI = ORIGINAL | {"model_type": "phi3", "partial_rotary_factor": 0.75}

# name: (config fields, max_model_len, max_positions)
CASES = {
    "default": ({}, None, 32_768),
    "linear": ({"rope_scaling": {"type": "linear", "factor": 3.0}}, None, 98_304),
    "dynamic": ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, None, 32_768),
    "llama3": ({"rope_scaling": LLAMA3}, None, 32_768),
    "llama3-new-spelling": ({"rope_parameters": LLAMA3 | {"rope_theta": 1e4}}, None, 32_768),
    "yarn": ({"rope_scaling": YARN}, None, 65_536),
    "yarn-no-original": ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, None, 131_072),
    "yarn-tuned": (
        {"rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}},
        None,
        65_536,
    ),
    "yarn-mscale": ({"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}, None, 65_536),
    "yarn-amplitude": ({"rope_scaling": YARN | {"attention_factor": 1.5}}, None, 65_536),
    "longrope-unasked": (PHI | {"rope_scaling": FACTORS | {"type": "longrope"}}, None, 8192),
    "longrope-short": (PHI | {"rope_scaling": FACTORS | {"type": "longrope"}}, 8192, 8192),
    "longrope-long": (PHI | {"rope_scaling": FACTORS | {"type": "longrope"}}, 8193, 32_768),
    "longrope-as-su": (PHI | {"rope_scaling": FACTORS | ORIGINAL | {"type": "su"}}, 8193, 32_768),
    "proportional": (
        {"head_dim": 512, "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
        None,
        32_768,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_frequencies_and_lengths(tmp_path, case):
    fields, max_model_len, max_positions = CASES[case]
    (tmp_path / "config.json").write_text(json.dumps(BASE | fields))
    spec = read_spec(tmp_path, max_model_len)
    rope = spec.layers[0].rope

    config = transformers.AutoConfig.from_pretrained(tmp_path)
    default = LlamaRotaryEmbedding.compute_default_rope_parameters
    compute = ROPE_INIT_FUNCTIONS.get(config.rope_parameters["rope_type"], default)
    expected, amplitude = compute(config, seq_len=max_model_len)
    live = expected[expected > 0].numpy()

    frequencies = np.array(rope.frequencies, np.float32)
    assert frequencies.tolist() == list(rope.frequencies)
    # torch's vectorised pow is itself off by a unit in the last place for a few exponents, and a blend
    # of two frequencies magnifies that.
    np.testing.assert_array_max_ulp(frequencies, live, maxulp=4)
    assert np.mean(frequencies == live) > 0.85
    assert (rope.pair_distance, rope.amplitude) == (len(expected), pytest.approx(amplitude))
    assert spec.max_positions == max_positions
