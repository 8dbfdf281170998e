"""A format for each kind of layer, and layers that stay unquantized."""

import pytest
from support.engines import DTYPES, assert_like_the_oracle, generate, logprob_errors, open_engine
from support.random_models import random_config, random_tokens

from snugllm import LLM
from snugllm._errors import ConfigError

INT8, INT4 = "int8_per_token_head", "int4_per_token_head"


def formats_of(engine):
    return [cache.group.format.short_name for cache in engine.runner.pool.caches]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kv_cache_dtype_global": INT4}, "int8 int4 int8 int4"),
        ({"kv_cache_dtype_sliding": INT4, "kv_cache_dtype_skip_layers": [0]}, "auto int8 int4 int8"),
        ({"kv_cache_dtype_skip_layers": ["sliding_window", "3"]}, "auto int8 auto auto"),
    ],
)
def test_each_layer_gets_its_format_and_prefixes_are_still_shared(dense, device, options, expected):
    prompt = random_tokens(150)
    with open_engine(dense.folder, device, kv_cache_dtype=INT8, **options) as engine:
        assert formats_of(engine) == expected.replace("auto", DTYPES[device]).split()
        [first], [again] = generate(engine, [prompt], 12), generate(engine, [prompt], 12)
    assert again.cached_tokens >= 128
    assert max(logprob_errors(answer, dense.oracle).mean() for answer in (first, again)) < 0.25


def test_skipping_every_layer_leaves_the_model_exact(model):
    options = {"kv_cache_dtype": INT4, "kv_cache_dtype_skip_layers": "sliding_window,full_attention"}
    with open_engine(model.folder, "cpu", **options) as engine:
        assert_like_the_oracle(generate(engine, [random_tokens(60)], 6), model.oracle, "cpu")


def test_skipping_a_kv_shared_layer_skips_its_source(kv_shared):
    with open_engine(kv_shared.folder, "cpu", kv_cache_dtype=INT4, kv_cache_dtype_skip_layers=[5]) as engine:
        skipped = [index for index, name in enumerate(formats_of(engine)) if name == "float32"]
        assert skipped == [engine.spec.layers[5].kv_source, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype_sliding": INT4}, "no sliding layers"),
        ({"kv_cache_dtype_global": "int3"}, "Unknown kv_cache_dtype_global 'int3'"),
        ({"kv_cache_dtype_skip_layers": ["2"]}, "layer 2, and this model's are 0 to 1"),
        ({"kv_cache_dtype_skip_layers": [-1]}, "takes layer indices"),
        ({"kv_cache_dtype_skip_layers": ["sliding"]}, "sliding_window and full_attention, not 'sliding'"),
        ({"kv_cache_dtype_skip_layers": True}, "takes layer indices"),
    ],
)
def test_a_bad_mix_is_refused_before_weights_load(tmp_path, options, message):
    random_config("llama").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        LLM(tmp_path, skip_tokenizer_init=True, **options)
