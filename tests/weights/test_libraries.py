"""What the quantization libraries themselves write. Each test skips where its library is not installed."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file
from support.exporters import CT, FORMATS, load_oracle
from support.logits import worst_error
from support.model_driver import ModelDriver
from support.tiny import tiny_model

from snugllm._config.model.reader import read_spec

TOLERANCE = 1e-3
# name: a preset, and changes to its weights' settings
PRESETS = {
    "w4a16": ("W4A16", {"group_size": 32}),
    "w4a16-asymmetric": ("W4A16_ASYM", {"group_size": 16, "actorder": "weight"}),
    "w8a16": ("W8A16", {"strategy": "channel", "group_size": None}),
    "w8a16-asymmetric": ("W8A16", {"strategy": "group", "group_size": 32, "symmetric": False}),
    "w8a8": ("W8A8", {}),
    "fp8-static": ("FP8", {}),
    "fp8-dynamic": ("FP8_DYNAMIC", {}),
    "fp8-block": ("FP8_BLOCK", {"block_structure": [128, 32]}),
    "nvfp4": ("NVFP4", {}),
}


def library(name):
    if (spec := importlib.util.find_spec(name)) is None:
        pytest.skip(f"{name} is not installed")
    return Path(spec.origin).parent


def calibrate(module):
    """Set a module's scales from its weights' range, as llm-compressor's simplest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    height = len(weight) if args.strategy == "tensor" else height
    blocks = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % height))
    blocks = blocks.view(-1, height, weight.shape[1] // width, width)
    factor = None
    if hasattr(module, "weight_global_scale"):
        factor = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale=factor)
    for name, value in module.named_parameters():
        if name in ("weight_scale", "weight_zero_point"):
            value.copy_((scale if name == "weight_scale" else zero).view_as(value))
        elif name.endswith("scale") and name.startswith("input"):
            value.fill_(1.0)
    return factor


@torch.no_grad()
@pytest.mark.parametrize("name", PRESETS)
def test_an_export_by_compressed_tensors(tmp_path, name):
    library("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization

    preset, changes = PRESETS[name]
    embeddings = ["re:.*embed_tokens_per_layer"] if name == "w4a16" else []
    scheme = quantization.preset_name_to_scheme(preset, ["Linear", *embeddings]).model_dump()
    scheme["weights"] |= changes
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    model, oracle = (load_oracle(tiny_model("gemma4-shared")) for _ in range(2))
    quantization.apply_quantization_config(model, config)
    for path, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            factor, args = calibrate(module), module.quantization_scheme.weights
            values = quantization.fake_quantize(
                module.weight, module.weight_scale, module.weight_zero_point, args, global_scale=factor
            )
            oracle.get_submodule(path).weight.copy_(values)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    driver = ModelDriver(tmp_path)
    assert not torch.is_tensor(driver.model.layers[0].feed_forward.mlp.down.weight)
    assert torch.is_tensor(driver.model.per_layer.table.linear.weight) != bool(embeddings)
    assert worst_error(driver, oracle) < TOLERANCE


# Its current release has dropped activation order.
@pytest.mark.parametrize(
    "name", [n for n, form in FORMATS.items() if form.library in (CT, "int8") and "actorder" not in n]
)
def test_compressed_tensors_reads_what_our_exporter_writes(name):
    library("compressed_tensors")
    from compressed_tensors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    parts, values = FORMATS[name].quantize(torch.randn(200, 256, generator=torch.Generator().manual_seed(0)))
    scheme = QuantizationScheme(**FORMATS[name].config()["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(FORMATS[name].config()["format"])
    parts = {key: part.contiguous() for key, part in parts.items()}
    theirs = compressor.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)["weight"]
    torch.testing.assert_close(theirs.float(), values, rtol=2**-7 if name == "nvfp4" else 0, atol=0)


@pytest.fixture(scope="module")
def modelopt_exports(tmp_path_factory, moe):
    """ModelOpt patches transformers when it is imported, so it gets a process of its own."""
    library("modelopt")
    folder = tmp_path_factory.mktemp("modelopt")
    script = Path(__file__).parents[1] / "support/modelopt_export.py"
    sources = {"experts": str(moe), "trained": tiny_model("gemma4-dense")}
    done = subprocess.run(
        [sys.executable, script, folder, json.dumps(sources)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return folder, sources


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
@pytest.mark.parametrize("model", ["trained", "experts"])
def test_an_export_by_modelopt(modelopt_exports, model, algorithm):
    folder, sources = modelopt_exports
    folder /= f"{model}-{algorithm}"
    values, oracle = load_file(folder / "dequantized/model.safetensors"), load_oracle(sources[model])
    for name, weight in oracle.state_dict().items():
        if weight.ndim == 3:
            parent, _, stack = name.rpartition(".")
            names = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for index, expert in enumerate(weight):
                expert.copy_(torch.cat([values[f"{parent}.{index}.{own}.weight"] for own in names]))
        elif name != "lm_head.weight":
            weight.copy_(values[name])
    assert read_spec(folder).quantization.fp8_cache
    assert worst_error(ModelDriver(folder), oracle) < TOLERANCE


def packer(monkeypatch, package, module):
    """AutoAWQ and AutoGPTQ no longer import beside transformers 5, but their packing modules do."""
    root, parents = library(package), module.split(".")[:-1]
    for path in (*(parents[:depth] for depth in range(len(parents) + 1)), ["utils"]):
        bare = ModuleType(".".join([package, *path]))
        bare.__path__ = [str(root.joinpath(*path))]
        monkeypatch.setitem(sys.modules, bare.__name__, bare)
    return importlib.import_module(f"{package}.{module}")


def rounded_layer(form):
    layer = torch.nn.Linear(256, 64, bias=False).requires_grad_(False)
    layer.weight.normal_(generator=torch.Generator().manual_seed(0))
    parts = form.quantize(layer.weight)[0]
    _, scales, zeros, groups, values = form.rounded(layer.weight)
    layer.weight.copy_(values)
    return layer, scales.float(), zeros, groups, parts


def test_autoawq_packs_as_our_exporter_does(monkeypatch):
    gemm = packer(monkeypatch, "awq", "modules.linear.gemm")
    layer, scales, zeros, _, ours = rounded_layer(FORMATS["awq"])
    theirs = gemm.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T).state_dict()
    torch.testing.assert_close(dict(theirs), ours, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.library == "gptq"])
def test_autogptq_packs_as_our_exporter_does(monkeypatch, name):
    form, qlinear = FORMATS[name], packer(monkeypatch, "auto_gptq", "nn_modules.qlinear.qlinear_cuda")
    layer, scales, zeros, groups, ours = rounded_layer(form)
    theirs = qlinear.QuantLinear(form.bits, form.group, 256, 64, bias=False)
    theirs.pack(layer, scales, zeros, groups)
    torch.testing.assert_close(dict(theirs.state_dict()), ours, rtol=0, atol=0, check_dtype=False)
