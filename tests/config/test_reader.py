import json
import random

import pytest
import transformers
from support.paths import shared
from support.published_configs import REFUSED, SERVED
from support.random_models import SHAPES, random_config

from snugllm._config.model.reader import read_spec
from snugllm._config.model.spec import ExpertsSpec
from snugllm._errors import ConfigError

MINIMAL = {
    "vocab_size": 262_144,
    "hidden_size": 2048,
    "intermediate_size": 96,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
}


def spec_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_spec(folder)


def test_every_published_config_has_a_verdict():
    assert {path.name for path in shared("gemma4/configs").iterdir()} == {*SERVED, *REFUSED}


@pytest.mark.parametrize(
    ("name", "layers", "global_layers", "kv_heads", "window", "readers", "k_eq_v"),
    [
        ("E2B", 35, 7, (1, 1), 512, 20, False),
        ("E4B", 42, 7, (2, 2), 512, 18, False),
        ("12B", 48, 8, (8, 1), 1024, 0, True),
        ("26B-A4B", 30, 5, (8, 2), 1024, 0, True),
        ("31B", 60, 10, (16, 4), 1024, 0, True),
    ],
)
def test_gemma4_shapes(name, layers, global_layers, kv_heads, window, readers, k_eq_v):
    spec = read_spec(shared(f"gemma4/configs/gemma-4-{name}-it"))
    assert len(spec.layers) == layers
    assert sum(layer.window is None for layer in spec.layers) == global_layers
    assert sum(layer.kv_source is not None for layer in spec.layers) == readers
    assert {(s.window, s.kv_heads, s.head_dim, s.rope.pairs, s.k_eq_v) for s in spec.layers} == {
        (window, kv_heads[0], 256, 128, False),
        (None, kv_heads[1], 512, 64, k_eq_v),
    }
    assert spec.experts == (ExpertsSpec(128, 8, 704) if name == "26B-A4B" else None)
    assert (spec.logit_cap, spec.tied_head, spec.checkpoint_dtype) == (30, True, "bfloat16")


def test_shared_layers_read_the_last_writer_of_their_kind():
    spec = read_spec(shared("gemma4/configs/gemma-4-E2B-it"))
    assert {(s.window, s.kv_source, s.mlp_width) for s in spec.layers[15:]} == {
        (512, 13, 12288),
        (None, 14, 12288),
    }
    assert spec.last_writer == 14


@pytest.mark.parametrize("name", SERVED)
def test_a_config_reads_the_same_after_transformers_saves_it(tmp_path, name):
    original = spec_of(tmp_path, json.loads(shared(f"gemma4/configs/{name}/config.json").read_text()))
    transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=False).save_pretrained(tmp_path)
    assert read_spec(tmp_path) == original


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in SHAPES.values()}))
def test_absent_fields_take_transformers_defaults(tmp_path, model_type):
    sparse = spec_of(
        tmp_path, MINIMAL | {"model_type": model_type, "eos_token_id": 1, "num_hidden_layers": 32}
    )
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_spec(tmp_path) == sparse


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"model_type": "llama", "sliding_window": 9}, [None, None]),
        ({"model_type": "mistral", "sliding_window": 9}, [9, 9]),
        ({"model_type": "mistral", "sliding_window": None}, [None, None]),
        ({"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]}, [4096, None]),
        ({"model_type": "phi3", "sliding_window": 9}, [9, 9]),
        ({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1}, [None, None]),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1}, [None, 4096]),
        ({"model_type": "gemma4_text", "layer_types": ["sliding_attention"] * 2}, [512, None]),
    ],
)
def test_windows(tmp_path, fields, windows):
    spec = spec_of(tmp_path, MINIMAL | fields | {"num_hidden_layers": 2})
    assert [layer.window for layer in spec.layers] == windows


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": None}, "model_type .* is missing"),
        ({"model_type": "mixtral"}, "'mixtral' is not supported. Use Gemma 4"),
        ({"hidden_size": None}, "hidden_size .* is missing"),
        ({"num_hidden_layers": "8"}, 'num_hidden_layers .* is "8"'),
        ({"num_key_value_heads": 5}, "divisor of the 32 query heads"),
        ({"hidden_activation": "relu"}, "hidden_activation .* one of: silu"),
        ({"layer_types": ["full_attention"]}, "layer_types .* a list of 8"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers .* each kind"),
        ({"use_bidirectional_attention": "all"}, "only causal"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input .* at least 262144"),
        ({"enable_moe_block": True}, "top_k_experts .* is missing"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq', which is not supported"),
        ({"model_type": "llama", "rope_scaling": {"type": "mrope"}}, "rope_type .* one of: default"),
        ({"model_type": "llama", "rope_scaling": {"type": "linear"}}, "rope_scaling.factor .* is missing"),
    ],
)
def test_a_bad_field_is_named(tmp_path, fields, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(tmp_path, MINIMAL | {"model_type": "gemma4_text"} | fields)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"{", "not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        (b"[]", "JSON object"),
    ],
)
def test_an_unreadable_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_spec(tmp_path)


JUNK = [None, -1, 0, 1, 3, 0.5, float("nan"), True, "", "a\nb", [], [[]], {}, {"a\nb": 1}, {"0": 1}]


def objects_in(value):
    if isinstance(value, dict) and value:
        yield value
        for inner in value.values():
            yield from objects_in(inner)


@pytest.mark.parametrize("shape", SHAPES)
def test_any_damaged_field_gives_a_spec_or_a_one_line_error(tmp_path, shape):
    config, rng = json.loads(random_config(shape).to_json_string()), random.Random(shape)
    for owner in objects_in(config):
        for field, value in owner.items():
            owner[field] = rng.choice(JUNK)
            try:
                assert spec_of(tmp_path, config).layers
            except ConfigError as error:
                assert "\n" not in str(error)
            owner[field] = value
