"""Random LoRA adapters, saved by PEFT, which is also their oracle."""

import copy

import torch

from snugllm._frontend.adapters.peft import AdapterReader
from support.engines import assert_like_the_oracle, engine_options, generate
from support.libraries import import_offline
from support.random_models import random_tokens


@torch.no_grad()
def save_adapter(folder, base, seed=0, strength=0.3, dtype=torch.float32, **settings):
    """Returns a copy of `base` that runs with the adapter."""
    peft = import_offline("peft")
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    generator = torch.Generator().manual_seed(seed)
    factors = {name: tensor for name, tensor in model.named_parameters() if ".lora_" in name}
    for name, tensor in factors.items():
        spread = tensor.shape[-1] ** -0.5 * (strength if ".lora_B" in name else 1)
        tensor.data = tensor.normal_(std=spread, generator=generator).to(dtype)
    model.save_pretrained(folder)
    return model.float()


def read_adapter(folder, model, name="adapter", **options):
    return AdapterReader(engine_options(model, "cpu", **options)).read(name, str(folder))


def assert_a_mix_is_like_peft(engine, base, model, device="cpu", **settings):
    """Two adapters and the base model, in one batch of long and short prompts."""
    folder, oracles, adapters = model if model.is_dir() else model.parent, [base], [None]
    for seed, own in enumerate([{}, {"r": 16, "lora_alpha": 8, "dtype": torch.bfloat16}]):
        oracles.append(save_adapter(folder / f"adapter-{seed}", base, seed, **own, **settings))
        adapters.append(read_adapter(folder / f"adapter-{seed}", model))
    prompts = [random_tokens(length, length) for length in (30, 41, 5, 4, 3, 37)]
    for answer, oracle in zip(generate(engine, prompts, 4, adapters * 2), oracles * 2, strict=True):
        assert_like_the_oracle([answer], oracle, device)
