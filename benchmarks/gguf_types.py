"""Writes the config of a Gemma 4 model in one of GGUF's mixes of types, to be timed with dummy weights.

    python benchmarks/gguf_types.py CONFIG_FOLDER Q4_K_M OUTPUT_FOLDER
    snugllm bench OUTPUT_FOLDER --load-format dummy

Q4_K_M is llama-quantize's mix. Any other type is used throughout, with Q6_K tables, as Google uses Q4_0.
"""

import json
import sys
from pathlib import Path

from snugllm._config.gguf.tensor_types import QUANTIZED
from snugllm._config.model.reader import read_spec
from snugllm._config.model.tensors import needed_tensors

# What llama-quantize takes where a row is not whole blocks of 256.
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "Q2_K": "Q4_0", "Q3_K": "Q4_0"}


def type_of(module, mix, layers):
    if "embed_tokens" in module:
        return "Q6_K"
    if mix != "Q4_K_M":
        return mix
    index, eighth = int(module.split(".")[2]), layers // 8
    favoured = index < eighth or index >= 7 * layers // 8 or (index - eighth) % 3 == 2
    return "Q6_K" if favoured and module.endswith(("v_proj", "down_proj")) else "Q4_K"


def write_config(source, mix, target):
    spec, types = read_spec(Path(source)), {}
    for name, shape in needed_tensors(spec).items():
        module = name.removesuffix(".weight")
        if len(shape) > 1 and not module.endswith(("router.proj", "per_layer_model_projection")):
            kind = type_of(module, mix, len(spec.layers))
            whole = shape[-1] % QUANTIZED[kind].weights == 0
            types.setdefault(kind if whole else FALLBACKS.get(kind, "IQ4_NL"), []).append(module)
    config = json.loads(Path(source, "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "gguf", "types": types}
    Path(target).mkdir(parents=True, exist_ok=True)
    Path(target, "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    write_config(*sys.argv[1:])
