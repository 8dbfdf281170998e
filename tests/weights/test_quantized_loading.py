"""The size of quantized weights, their dummies, the streamer, and what is refused."""

import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.engines import assert_like_the_oracle, generate, open_engine
from support.exporters import FORMATS, Integers, export
from support.random_models import random_tokens, save_random_model

from snugllm import LLM
from snugllm._cli import main
from snugllm._config.model.reader import read_spec
from snugllm._config.model.size import weight_bytes
from snugllm._config.model.tensors import needed_tensors
from snugllm._errors import ConfigError
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.checkpoint import Checkpoint
from snugllm._weights.dummy import DummyWeights
from snugllm._weights.loader import Weights

CPU = torch.device("cpu")
UP = "model.layers.1.mlp.up_proj"


def everything(spec, source):
    weights = Weights(source, needed_tensors(spec), CPU, torch.bfloat16)
    return {
        name: weights.matrix(name.removesuffix(".weight")) if len(shape) > 1 else weights.read(name)
        for name, shape in weights.shapes.items()
    }


def tensors_of(matrix):
    parts = vars(matrix) if isinstance(matrix, PackedMatrix) else {"weight": matrix}
    return {name: part for name, part in parts.items() if torch.is_tensor(part)}


@pytest.mark.parametrize("name", [*FORMATS, "at-load"])
def test_dummies_and_plans_have_a_checkpoints_true_layout(tmp_path, moe, name):
    if name == "at-load":
        folder, spec = moe, read_spec(moe, None, "fp8")
    else:
        form = FORMATS[name]
        router = (
            form if form.library in ("awq", "gptq", "gptq_v2", "fp8") else None
        )  # their configs leave it in
        export(
            moe, tmp_path, form, choose=lambda m: router if "router" in m else None if "embed" in m else form
        )
        folder, spec = tmp_path, read_spec(tmp_path)
    real, dummy = (
        everything(spec, source) for source in (Checkpoint(folder, spec), DummyWeights(spec, CPU, 0))
    )

    size = 0
    for key in real:
        layouts = [{n: (t.dtype, t.shape) for n, t in tensors_of(own[key]).items()} for own in (real, dummy)]
        assert layouts[0] == layouts[1] or "column_order" in layouts[1], key  # one group has no order
        for part, tensor in [*tensors_of(real[key]).items(), *tensors_of(dummy[key]).items()]:
            assert (tensor.mT if part in ("scales", "zeros") else tensor).is_contiguous()
        size += sum(t.nbytes for n, t in tensors_of(real[key]).items() if n != "column_order")
    assert weight_bytes(spec, 2) == size
    values = dequantize(dummy["model.layers.0.experts.down_proj.weight"], torch.float32)
    assert (values.mean(), values.std()) == pytest.approx((0, 0.02), abs=3e-4)


def test_plan_counts_quantized_weights(moe, capsys):
    sizes = []
    for flags in [], ["-q", "fp8"]:
        assert main(["plan", str(moe), "--gpu-memory", "8GiB", "--json", *flags]) == 0
        sizes.append(json.loads(capsys.readouterr().out)["weight_bytes"])
    assert 0.5 < sizes[1] / sizes[0] < 0.55


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("w4a16", {"weight_scale": None}, f"lacks {UP}.weight_scale"),
        ("w4a16", {"weight_scale": torch.ones(96, 3)}, r"weight_scale, \[96, 3\] in place of \[96, 2\]"),
        ("w4a16", {"weight_packed": torch.ones(96, 8).long()}, "I64 in place of I32"),
        ("w8a16-g64-asymmetric", {"weight_zero_point": None}, "lacks .*weight_zero_point"),
        ("fp8-tensor", {"input_scale": torch.ones(64)}, "misshapen .*input_scale"),
        ("fp8-tensor", {"weight": torch.ones(96, 64)}, "unexpected .*_scale"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(64)}, "unexpected .*pre_quant_scale"),
        ("gptq-8-bit-asymmetric", {"g_idx": torch.zeros(64).int()}, f"g_idx of {UP} .* groups of 32"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, changes, message):
    save_random_model(tmp_path, "llama")
    export(tmp_path, tmp_path / "out", FORMATS[name])
    path = tmp_path / "out/model.safetensors"
    tensors = load_file(path) | {f"{UP}.{part}": tensor for part, tensor in changes.items()}
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(ConfigError, match=message) as caught:
        open_engine(tmp_path / "out", "cpu")
    assert "\n" not in str(caught.value)


def test_the_biases_that_gptq_exports_add_are_passed_over_if_zero(tmp_path):
    save_random_model(tmp_path, "qwen2")  # whose Q, K and V have real ones
    oracle = export(tmp_path, tmp_path / "out", FORMATS["gptq-8-bit-asymmetric"])
    tensors = load_file(path := tmp_path / "out/model.safetensors")
    biases = {
        name.replace("scales", "bias"): torch.zeros(tensor.shape[1])
        for name, tensor in tensors.items()
        if name.endswith(".scales")
    }
    save_file({name: tensor.clone() for name, tensor in (biases | tensors).items()}, path)
    with open_engine(path.parent, "cpu") as engine:
        assert_like_the_oracle(generate(engine, [random_tokens(20)], 3), oracle, "cpu")

    biases["model.layers.1.mlp.up_proj.bias"][3] = 0.5
    save_file({name: tensor.clone() for name, tensor in (biases | tensors).items()}, path)
    with pytest.raises(ConfigError, match=r"layers\.1\.mlp\.up_proj\.bias' is not zero"):
        open_engine(path.parent, "cpu")


def test_rows_that_do_not_fill_words_are_refused(tmp_path):
    save_random_model(tmp_path, "llama", intermediate_size=100)
    export(tmp_path, tmp_path / "out", Integers("compressed-tensors"))
    with pytest.raises(ConfigError, match="down_proj is quantized, but its rows of 100"):
        open_engine(tmp_path / "out", "cpu")


def test_a_tokenizer_that_is_an_lfs_pointer_is_refused(tmp_path):
    save_random_model(tmp_path, "llama")
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(
        ConfigError, match=re.escape("tokenizer.json is a Git LFS pointer. Run 'git lfs pull'")
    ):
        LLM(tmp_path)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_streamer_reads_the_same_weights(tmp_path, monkeypatch, quantized):
    pytest.importorskip("runai_model_streamer")
    oracle = save_random_model(tmp_path, "gemma4-e2b", max_shard_size="100KB")
    folder = tmp_path / "out" if quantized else tmp_path
    if quantized:
        oracle = export(tmp_path, folder, FORMATS["nvfp4"])
    monkeypatch.delattr("snugllm._weights.files.MappedFiles.read")
    with open_engine(folder, "cpu", load_format="runai_streamer") as engine:
        assert_like_the_oracle(generate(engine, [random_tokens(20)], 3), oracle, "cpu")


def test_a_missing_streamer_is_reported_before_any_download(monkeypatch):
    monkeypatch.setitem(sys.modules, "runai_model_streamer", None)
    with pytest.raises(ConfigError, match=re.escape("pip install 'snugllm[runai]'")):
        open_engine("./absent", "cpu", load_format="runai_streamer")
