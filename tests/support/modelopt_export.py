"""Exports models with NVIDIA's ModelOpt: modelopt_export.py FOLDER '{"name": "source folder"}'

Each export has an FP8 KV scheme, and under `dequantized` the weights that ModelOpt reads back from it.
"""

import copy
import json
import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file


def dequantized(tensors, name):
    weight, scale = tensors[name], tensors.get(f"{name}_scale")
    if scale is None:
        return weight
    if weight.dtype is torch.float8_e4m3fn:
        return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale)
    packed = NVFP4QTensor((len(weight), 2 * weight.shape[1]), torch.float32, weight)
    return packed.dequantize(scale=scale, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16})


def export(source, target, algorithm):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = copy.deepcopy(getattr(mtq, f"{algorithm}_DEFAULT_CFG"))
    config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    tokens = torch.randint(3, 256, (2, 32), generator=torch.Generator().manual_seed(0))
    mtq.quantize(model, config, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=target)
    tensors = load_file(target / "model.safetensors")
    (target / "dequantized").mkdir()
    save_file(
        {name: dequantized(tensors, name) for name in tensors}, target / "dequantized/model.safetensors"
    )


if __name__ == "__main__":
    for name, source in json.loads(sys.argv[2]).items():
        for algorithm in ("FP8", "NVFP4"):
            export(source, Path(sys.argv[1], f"{name}-{algorithm}"), algorithm)
