"""float32 logits equal transformers', through chunked prefill and decode."""

import json
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.logits import CHUNKS, SEQUENCES, worst_error
from support.model_driver import ModelDriver
from support.random_models import (
    SHAPES,
    WINDOW,
    oracle_logits,
    random_config,
    randomize,
    save_random_model,
)

from snugllm._ops.reference import ReferenceOps

TOLERANCE = 1e-4


@pytest.mark.parametrize("narrow", [False, True], ids=["all-rows", "narrowed"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_family_and_shape(tmp_path, shape, narrow):
    oracle = save_random_model(tmp_path, shape)
    assert worst_error(ModelDriver(tmp_path), oracle, narrow) < TOLERANCE


@pytest.mark.parametrize("compact", [False, True], ids=["plain", "compact"])
@pytest.mark.parametrize("shape", ["gemma4-12b", "gemma4-26b", "gemma4-31b"])
def test_both_rows_at_real_head_sizes(tmp_path, shape, compact):
    oracle = save_random_model(tmp_path, shape, head_dim=256, global_head_dim=512)
    driver = ModelDriver(tmp_path, compact=compact)
    assert [group.key_dim for group in driver.layout.groups] == [256, 128 if compact else 512]
    assert worst_error(driver, oracle) < TOLERANCE
    assert worst_error(driver, oracle, narrow=True) < TOLERANCE


EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
VARIANTS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "llama-large-eps": ("llama", {"rms_norm_eps": 1e-2, "num_key_value_heads": 4}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "phi3-partial-rotary": ("phi3", {"partial_rotary_factor": 0.75}),
    "gemma4-untied-biased": ("gemma4-31b", {"tie_word_embeddings": False, "attention_bias": True}),
    "gemma4-large-eps": ("gemma4-e2b", {"rms_norm_eps": 1e-2}),
    "gemma4-everything": ("gemma4-e2b", EXPERTS | {"attention_k_eq_v": True}),
    "gemma3n-other-stream": ("gemma3n", {"altup_num_inputs": 3, "altup_active_idx": 1}),
    "gemma3n-unscaled": ("gemma3n", {"altup_correct_scale": False, "attention_bias": True}),
    "gemma3n-unshared": (
        "gemma3n",
        {"num_kv_shared_layers": 0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    **{f"head-{size}": ("llama", {"head_dim": size}) for size in (64, 80, 96, 128, 192)},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variants(tmp_path, variant):
    shape, overrides = VARIANTS[variant]
    oracle = save_random_model(tmp_path, shape, **overrides)
    assert worst_error(ModelDriver(tmp_path), oracle) < TOLERANCE


ORIGINAL = {"original_max_position_embeddings": 32}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": ORIGINAL | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ORIGINAL | {"factor": 32.0},
    "proportional": {"partial_rotary_factor": 0.5, "factor": 2.0},
}


@pytest.mark.parametrize("scheme", ROPES)
def test_rope_scalings(tmp_path, scheme):
    rope = {"rope_type": scheme, "rope_theta": 500.0, **ROPES[scheme]}
    oracle = save_random_model(tmp_path, "llama", rope_parameters=rope)
    assert worst_error(ModelDriver(tmp_path), oracle) < TOLERANCE


@pytest.mark.parametrize(("original", "max_model_len"), [(32, 128), (128, 128)], ids=["long", "short"])
def test_longrope(tmp_path, original, max_model_len):
    factors = {"short_factor": [1 + i / 10 for i in range(6)], "long_factor": [1.0 + i for i in range(6)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **factors}
    oracle = save_random_model(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=original
    )
    assert worst_error(ModelDriver(tmp_path, max_model_len=max_model_len), oracle) < TOLERANCE


def test_a_sharded_multimodal_checkpoint(tmp_path):
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma4Config(
        text_config=random_config("gemma4-e2b"),
        vision_config=small
        | {"intermediate_size": 32, "num_key_value_heads": 2, "position_embedding_size": 8},
        audio_config=small | {"output_proj_dims": 32},
    )
    oracle = transformers.Gemma4ForConditionalGeneration(config).eval()
    randomize(oracle.model.language_model)
    oracle.save_pretrained(tmp_path, max_shard_size="300KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) > 2
    assert {"model.vision_tower", "model.audio_tower"} <= {".".join(name.split(".")[:2]) for name in shards}
    assert worst_error(ModelDriver(tmp_path), oracle) < TOLERANCE


def test_gemma3n_tokens_past_the_per_layer_table_take_its_first_row(tmp_path):
    oracle = save_random_model(tmp_path, "gemma3n", vocab_size_per_layer_input=200)
    # transformers' multimodal wrapper does this, and its text model alone would fail.
    oracle.model.embed_tokens_per_layer.register_forward_pre_hook(lambda _, ids: ids[0] * (ids[0] < 200))
    assert worst_error(ModelDriver(tmp_path), oracle) < TOLERANCE


def test_shared_layers_ignore_their_own_kv_tensors(tmp_path):
    save_random_model(tmp_path / "absent", "gemma4-e2b")
    save_random_model(tmp_path / "nan", "gemma4-e2b")
    tensors = load_file(tmp_path / "absent/model.safetensors")
    for layer in (3, 4, 5):
        for name in ("k_proj", "v_proj", "k_norm"):
            own = f"model.layers.{layer}.self_attn.{name}.weight"
            assert own not in tensors
            tensors[own] = tensors[f"model.layers.{layer - 3}.self_attn.{name}.weight"] * torch.nan
    save_file(tensors, tmp_path / "nan/model.safetensors")
    absent, nan = (ModelDriver(tmp_path / name).run(SEQUENCES, CHUNKS) for name in ("absent", "nan"))
    assert all(torch.equal(absent[place], nan[place]) for place in absent)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", ["gemma4-e2b", "gemma4-26b", "gemma3n", "qwen3"])
def test_half_precision_is_as_close_as_transformers_own(tmp_path, shape, dtype):
    exact = oracle_logits(save_random_model(tmp_path, shape), SEQUENCES[0])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    their_error = (oracle_logits(theirs, SEQUENCES[0]) - exact).abs().median()
    ours = torch.stack(list(ModelDriver(tmp_path, dtype=dtype).run(SEQUENCES[:1], CHUNKS[:1]).values()))
    assert (ours - exact).abs().median() < 1.25 * their_error


class RecordingOps:
    """Notes each op that the model calls, with the row count of its result."""

    def __init__(self):
        self.ops, self.calls = ReferenceOps(), []

    def __getattr__(self, name):
        def call(*args, **kwargs):
            result = getattr(self.ops, name)(*args, **kwargs)
            self.calls.append((name, len(result) if torch.is_tensor(result) else None))
            return result

        return call


@pytest.mark.parametrize("shape", ["gemma4-e2b", "gemma3n"])
def test_prefill_skips_the_layers_after_the_last_write(tmp_path, shape):
    save_random_model(tmp_path, shape)
    ops = RecordingOps()
    ModelDriver(tmp_path, ops=ops).run(SEQUENCES[:1], [[20, 10, 1]], narrow=True)
    attended = [rows for name, rows in ops.calls if name == "attend"]
    assert attended == [20, 20] + [10, 10, 1, 1, 1, 1] + [1] * 6


def test_a_layer_with_experts_takes_eight_ops(tmp_path):
    save_random_model(tmp_path, "gemma4-26b")
    ops = RecordingOps()
    ModelDriver(tmp_path, ops=ops).run(SEQUENCES[:1], [[1]])
    per_layer = Counter(linear=3, attend=1, add_norm=2, experts=1, mlp=1)  # with the router
    per_pass = Counter(embed=1, rope_table=2, norm=1, linear=1, end_pass=1)
    assert Counter(name for name, _ in ops.calls) == sum([per_layer] * 4, per_pass)
