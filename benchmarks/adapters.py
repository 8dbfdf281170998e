"""What LoRA costs in decoding, on random weights of full size and random adapters on every linear layer.

    python benchmarks/adapters.py CONFIG_FOLDER [--adapters 4] [--rank 16]

It runs the model without enable_lora, and then with it. The requests take the adapters in turn.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from snugllm import LLM, SamplingParams
from snugllm._config.lora import adaptable
from snugllm._config.model.reader import read_spec
from snugllm._config.model.tensors import needed_tensors
from snugllm.lora.request import LoRARequest

STREAMS, PROMPT_TOKENS, ANSWER_TOKENS = (1, 64), 128, 128
RUNS = 3
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "disable_log_stats": True,
    "enable_prefix_caching": False,
    "kv_cache_dtype": "int8_per_token_head",
    "kv_cache_memory_bytes": 8 * 2**30,
    "max_model_len": 4096,
    "max_num_seqs": max(STREAMS),
    "cpu_offload_gb": 0,
}


def random_adapters(model, folder, count, rank):
    """Each name is an adapter of its own to the engine, so one set of files will do."""
    tensors = {}
    for module, (outputs, inputs) in adaptable(needed_tensors(read_spec(Path(model)))).items():
        for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
            tensors[f"base_model.model.{module}.lora_{factor}.weight"] = (
                0.02 * torch.randn(shape)
            ).bfloat16()
    save_file(tensors, Path(folder, "adapter_model.safetensors"))
    Path(folder, "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return [LoRARequest(f"adapter-{number}", number, folder) for number in range(1, count + 1)]


def speed(llm, streams, adapters, tokens=ANSWER_TOKENS):
    """Generated tokens per second, prefill included."""
    prompts = [
        {"prompt_token_ids": random.choices(range(100, 1000), k=PROMPT_TOKENS)} for _ in range(streams)
    ]
    requests = [adapters[index % len(adapters)] for index in range(streams)]
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    began = time.perf_counter()
    llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    return streams * tokens / (time.perf_counter() - began)


def speeds(model, adapters, **options):
    llm = LLM(model, **OPTIONS, **options)
    speed(llm, max(STREAMS), adapters, tokens=2)
    return [median(speed(llm, streams, adapters) for _ in range(RUNS)) for streams in STREAMS]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config_folder")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    base = speeds(args.config_folder, [None])
    with tempfile.TemporaryDirectory() as folder:
        adapters = random_adapters(args.config_folder, folder, args.adapters, args.rank)
        limits = {"max_loras": args.adapters, "max_lora_rank": args.rank}
        adapted = speeds(args.config_folder, adapters, enable_lora=True, **limits)
    for streams, without, with_lora in zip(STREAMS, base, adapted, strict=True):
        print(f"{streams} streams: {without:,.0f} tokens/s, {with_lora / without:.1%} of that with LoRA")


if __name__ == "__main__":
    main()
