"""Every cache format decodes with every published config and head size, or is refused before weights load."""

import json

import pytest
from support.engines import generate, logprob_errors, open_engine
from support.paths import shared
from support.published_configs import REFUSED, SERVED
from support.random_models import random_config, random_tokens, save_random_model

from snugllm._config.cache_formats import FORMAT_CHOICES, cache_format
from snugllm._config.model.reader import read_spec
from snugllm._errors import ConfigError
from snugllm._kv_cache.layout import plan_layout

# The mean error of a logprob that each format may cause: about twice what it does.
ERRORS = {
    "auto": 1e-5,
    "float16": 1e-3,
    "bfloat16": 6e-3,
    "int8_per_token_head": 0.02,
    "fp8_per_token_head": 0.09,
    "fp8_e4m3": 0.09,
    "fp8_e5m2": 0.18,
    "int4_per_token_head": 0.25,
    "int4_recent_int8": 0.05,
    "int3_recent_int8": 0.1,
}
ANY_HEAD_SIZE = list(ERRORS)[:-1]
NARROW = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 256,
    "pad_token_id": 0,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 16,
    "moe_intermediate_size": 16,
    "num_experts": 8,
}


def save_narrowed_config(name, folder):
    """The same heads, ropes and windows, in a model that is narrow and a few layers deep."""
    config = json.loads(shared(f"gemma4/configs/{name}/config.json").read_text())
    text = config.get("text_config", config)
    text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])
    text.update({field: value for field, value in NARROW.items() if text.get(field)})
    kinds = text.get("layer_types") or [None]
    kinds = [kinds[0], kinds[-1]] * (2 if text.get("num_kv_shared_layers") else 1)
    text.update(num_hidden_layers=len(kinds), layer_types=kinds, num_kv_shared_layers=len(kinds) - 2)
    if pattern := text.get("activation_sparsity_pattern"):
        text["activation_sparsity_pattern"] = pattern[: len(kinds)]
    if kinds[0] is None:
        del text["layer_types"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", SERVED)
def test_every_format_decodes_with_a_published_config(tmp_path, name):
    save_narrowed_config(name, tmp_path)
    whole = read_spec(shared(f"gemma4/configs/{name}"))
    for kv_cache_dtype in FORMAT_CHOICES:
        with open_engine(tmp_path, "cpu", kv_cache_dtype=kv_cache_dtype, load_format="dummy") as engine:
            [answer] = generate(engine, [random_tokens(20)], 3)
        assert (len(answer.tokens), answer.finish_reason) == (3, "length")

        layout = plan_layout(whole, cache_format(kv_cache_dtype, "bfloat16"))
        assert [(g.kv_heads, g.key_dim, g.value_dim, g.window) for g in layout.groups] == [
            (g.kv_heads, g.key_dim, g.value_dim, g.window) for g in engine.layout.groups
        ]
        assert max(map(layout.padding, layout.main_groups)) <= 0.02


@pytest.mark.parametrize("name", REFUSED)
def test_other_published_configs_are_refused_in_one_line(name):
    with pytest.raises(ConfigError, match=REFUSED[name]) as refusal:
        open_engine(shared(f"gemma4/configs/{name}"), "cpu")  # the folder has no weights to load
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("device", "head_dim", "formats"),
    [
        *(
            ("cpu", head_dim, ERRORS if head_dim == 96 else ANY_HEAD_SIZE)
            for head_dim in (16, 64, 80, 96, 128, 192)
        ),
        pytest.param("cuda", 80, ["int4_per_token_head"], marks=pytest.mark.gpu),
        pytest.param("cuda", 128, ["int8_per_token_head"], marks=pytest.mark.gpu),
    ],
)
def test_every_format_stays_near_the_oracle_at_any_head_size(tmp_path, device, head_dim, formats):
    oracle = save_random_model(tmp_path, "llama", head_dim=head_dim)
    for kv_cache_dtype in formats:
        with open_engine(tmp_path, device, kv_cache_dtype=kv_cache_dtype) as engine:
            [answer] = generate(engine, [random_tokens(40)], 12)
        assert logprob_errors(answer, oracle).mean() < ERRORS[kv_cache_dtype], kv_cache_dtype


def test_a_prefix_hit_brings_back_the_precise_copies(tmp_path, device):
    """Sliding, global and KV-shared layers. With prompts fed 16 tokens at a time, a hit changes no read."""
    save_random_model(tmp_path, "gemma4-e2b")
    prompt = random_tokens(100)
    with open_engine(
        tmp_path, device, kv_cache_dtype="int4_recent_int8", max_num_batched_tokens=16, max_num_seqs=1
    ) as engine:
        [cold], [warm] = (generate(engine, [prompt], 40) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 96)
    assert warm.tokens == cold.tokens


def test_three_bits_are_refused_for_a_head_that_they_cannot_pack(tmp_path):
    random_config("llama", head_dim=80).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="multiple of 32 dims, and this model's have 80"):
        open_engine(tmp_path, "cpu", kv_cache_dtype="int3_recent_int8")


def test_a_turboquant_name_starts_on_the_nearest_format(tmp_path, caplog):
    save_random_model(tmp_path, "llama")
    with open_engine(tmp_path, "cpu", kv_cache_dtype="turboquant_4bit_nc") as engine:
        assert engine.layout.format_name == "int4_recent_int8"
        size = engine.layout.groups[0].bytes_per_token
    assert f"starts on its own int4_recent_int8. The cache takes {size:,} bytes a token." in caplog.text


def test_experts_answer_as_the_oracles_do(tmp_path, device):
    oracle = save_random_model(tmp_path, "gemma4-26b")
    with open_engine(tmp_path, device) as engine:
        answers = generate(engine, [random_tokens(100), random_tokens(5, seed=1)], 12)
    # In 16 bits a near tie may send a token to another expert, so single positions can be far off.
    for answer in answers:
        assert logprob_errors(answer, oracle).median() < (1e-5 if device == "cpu" else 0.02)
