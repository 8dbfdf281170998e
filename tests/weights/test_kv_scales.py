"""Checkpoints that were calibrated for an FP8 cache."""

import pytest
from support.engines import open_engine
from support.exporters import FORMATS, export

FP8_CACHE = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}


@pytest.mark.parametrize(
    ("declared", "option", "chosen"),
    [(FP8_CACHE, "auto", "fp8_e4m3"), (FP8_CACHE, "bfloat16", "bfloat16"), ({}, "auto", "float32")],
)
def test_auto_follows_the_checkpoint(tmp_path, moe, declared, option, chosen):
    form = FORMATS["modelopt-fp8"]
    export(moe, tmp_path, form, config=form.config() | declared)
    with open_engine(tmp_path, "cpu", kv_cache_dtype=option) as engine:
        assert engine.layout.groups[0].format.name == chosen
