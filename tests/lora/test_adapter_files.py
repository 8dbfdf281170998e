"""An adapter is read whole, under any exporter's names, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import read_adapter, save_adapter
from support.engines import open_engine
from support.random_models import save_random_model

from snugllm._cli import main
from snugllm._config import hub
from snugllm._errors import ConfigError
from snugllm._frontend.adapters.peft import CONFIG_FILE, WEIGHTS_FILE

UP = "base_model.model.model.layers.1.mlp.up_proj"
TOWER = "base_model.model.model.vision_tower.encoder.layers.0.mlp.up_proj.linear"


def pair(module, b=1.0):
    return {f"{module}.lora_A.weight": torch.ones(4, 8), f"{module}.lora_B.weight": torch.full((8, 4), b)}


@pytest.fixture
def changed(tuned, toy_model, tmp_path):
    def read(config=None, tensors=None, rename=str, **options):
        settings = json.loads((tuned.a / CONFIG_FILE).read_text()) | (config or {})
        (tmp_path / CONFIG_FILE).write_text(json.dumps(settings), "utf-8-sig")
        stored = load_file(tuned.a / WEIGHTS_FILE) | (tensors or {})
        save_file({rename(n): t for n, t in stored.items() if t is not None}, tmp_path / WEIGHTS_FILE)
        return read_adapter(tmp_path, toy_model, **options)

    return read


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.layers", "model.language_model.layers"),
        ("model.layers", "language_model.model.layers"),
        ("model.layers", "layers"),
        ("base_model.model.", ""),
        (".weight", ".default.weight"),
    ],
)
def test_other_spellings(changed, old, new):
    assert changed(rename=lambda name: name.replace(old, new)).digest == changed().digest


def test_towers_pass_where_they_cannot_matter(changed):
    plain = changed().digest
    assert changed(tensors=pair(TOWER, b=0.0)).digest == plain
    assert changed(tensors=pair(TOWER), language_model_only=True).digest == plain


def test_the_digest_follows_the_name_the_scale_and_the_weights(changed):
    other = {f"{UP}.lora_B.weight": torch.ones(96, 4)}
    adapters = changed(), changed(name="other"), changed({"lora_alpha": 7}), changed(tensors=other)
    assert len({adapter.digest for adapter in adapters}) == 4


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, 'peft_type .* is "IA3"'),
        ({"use_dora": True}, {}, "use_dora set"),
        ({"bias": "all", "modules_to_save": ["lm_head"]}, {}, "modules_to_save and bias set"),
        ({"alora_invocation_tokens": [3]}, {}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "'pissa_niter_4', changes the base"),
        ({"r": 8}, {}, "rank 4, but adapter_config.json says 8"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern .* regular expressions"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 8)}, "lora_embedding_A"),
        ({}, pair("base_model.model.lm_head"), "changes 'lm_head'"),
        ({}, pair(TOWER), "has no 'model.vision_tower"),
        ({}, pair(UP.replace(".1.", ".7.")), "no 'model.layers.7.mlp.up_proj'"),
        ({}, pair(UP), r"\[8, 4\] by \[4, 8\], where this model's is \[96, 64\]"),
        ({}, {f"{UP}.lora_B.weight": None}, "lacks lora_A or lora_B"),
        ({}, {f"{UP}.lora_B.weight": torch.full((96, 4), np.nan)}, "NaN"),
        ({}, {f"{UP}.lora_B.weight": torch.full((96, 4), -np.inf).bfloat16()}, "infinite"),
        ({}, {f"{UP}.lora_B.weight": torch.ones(96, 4).char()}, "is I8"),
    ],
)
def test_what_cannot_apply_is_named(changed, config, tensors, message):
    with pytest.raises(ConfigError, match=f"Cannot use the adapter 'adapter'.*{message}"):
        changed(config, tensors)


def test_a_rank_over_the_limit(changed):
    with pytest.raises(ConfigError, match="rank 4, but max_lora_rank is 2"):
        changed(max_lora_rank=2)


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        (CONFIG_FILE, None, "has no adapter_config.json"),
        (CONFIG_FILE, b"{", "not valid JSON"),
        (WEIGHTS_FILE, None, "safe_serialization"),
        (WEIGHTS_FILE, b"\x40" + bytes(20), "truncated or damaged"),
        (WEIGHTS_FILE, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_file(tuned, toy_model, tmp_path, file, data, message):
    path = shutil.copytree(tuned.a, tmp_path / "a") / file
    path.unlink() if data is None else path.write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_adapter(path.parent, toy_model)


def test_a_name_on_the_hub(tuned, toy_model, monkeypatch):
    def fetch_files(repo, revision, choose, download_dir):
        listed = [CONFIG_FILE, WEIGHTS_FILE, "optimizer.pt"]
        assert (repo, choose(listed, None)) == ("owner/tuned", (CONFIG_FILE, WEIGHTS_FILE))
        return tuned.a

    monkeypatch.setattr(hub, "fetch_files", fetch_files)
    assert len(read_adapter("owner/tuned", toy_model).updates) == 14


def test_adapters_on_experts_are_refused(tmp_path):
    base = save_random_model(tmp_path, "gemma4-26b")
    save_adapter(tmp_path / "a", base, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    with pytest.raises(ConfigError, match=r"changes 'model\.layers\.0\.experts"):
        read_adapter(tmp_path / "a", tmp_path)


def test_plan_counts_what_the_engine_holds(toy_model, capsys):
    flags = ["--enable-lora", "--max-loras=3", "--max-lora-rank=20", "--dtype=bfloat16"]
    assert main(["plan", str(toy_model), "--gpu-memory=8GiB", "--json", *flags]) == 0
    with open_engine(
        toy_model, "cpu", enable_lora=True, max_loras=3, max_lora_rank=20, dtype="bfloat16"
    ) as engine:
        held = sum(t.nbytes for layer in engine.runner.model.adapters._layers for t in layer.low_rank[:2])
    assert json.loads(capsys.readouterr().out)["budget_bytes"]["adapters"] == held
