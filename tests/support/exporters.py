"""Writes quantized checkpoints as each library does, without the library, and gives their oracle.

Nothing here uses the loader's code. tests/weights/test_libraries.py checks it against the libraries.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import pad

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PLAIN = ("embed_tokens", "lm_head", "router")


def by_block(weight, block, reduce):
    """One value for each block (0 stands for a whole dim), and the same spread over the weights."""
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    padded = pad(weight, (0, -weight.shape[1] % width, 0, -weight.shape[0] % height))
    values = reduce(padded.view(-1, height, padded.shape[1] // width, width))
    spread = values.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    return values, spread[: weight.shape[0], : weight.shape[1]]


def words(codes, bits, order=None):
    """Pack the last dim into int32, low bits first."""
    count = 32 // bits
    codes = pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (codes[..., order or slice(None)] << bits * torch.arange(count)).sum(-1).int()


@dataclass(frozen=True)
class Integers:
    library: str  # "compressed-tensors", "int8" (its unpacked form), "awq", "gptq" or "gptq_v2"
    bits: int = 4
    group: int = 32  # 0 is a whole row
    symmetric: bool = True
    reordered: bool = False

    def rounded(self, weight, seed=0):
        """Codes, scales, zeros, the group of each column, and the values that they stand for."""
        columns, top = weight.shape[1], 2**self.bits - 1
        order = torch.arange(columns)
        if self.reordered:
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(seed))

        def scale(blocks):
            span = blocks.amax((1, 3)).clamp(min=0) - blocks.amin((1, 3)).clamp(max=0)
            span = 2 * blocks.abs().amax((1, 3)) if self.symmetric else span
            return (span / top).clamp(min=1e-4).bfloat16().half()  # which either 16-bit type holds

        def zero(blocks):
            lowest = (-blocks.amin((1, 3)) / scale(blocks)).round().clamp(1, top)
            return torch.full_like(lowest, 2 ** (self.bits - 1)) if self.symmetric else lowest

        scales, zeros = (by_block(weight[:, order], (1, self.group), reduce)[0] for reduce in (scale, zero))
        groups = order.argsort() // (self.group or columns)
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
        return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]

    def quantize(self, weight, seed=0):
        codes, scales, zeros, groups, values = self.rounded(weight, seed)
        bits = self.bits
        if self.library == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {
                "qweight": words(codes.T, 4, order),
                "qzeros": words(zeros.T, 4, order),
                "scales": scales.T,
            }
        elif self.library.startswith("gptq"):
            zeros = words(zeros.T - int(self.library == "gptq"), bits)
            parts = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}
        elif self.library == "int8":
            parts = {"weight": (codes - 128).char(), "weight_scale": scales}
            parts |= {} if self.symmetric else {"weight_zero_point": (zeros - 128).char()}
        else:
            parts = {"weight_packed": words(codes, bits), "weight_scale": scales}
            parts |= {"weight_shape": torch.tensor(weight.shape)}
            parts |= {} if self.symmetric else {"weight_zero_point": words(zeros.T, bits).T}
            parts |= {"weight_g_idx": groups} if self.reordered else {}
        return parts, values

    def config(self):
        common = {"bits": self.bits, "group_size": self.group or -1}
        if self.library == "awq":
            return common | {"quant_method": "awq", "version": "gemm", "zero_point": True}
        if self.library.startswith("gptq"):
            own = {"sym": self.symmetric, "desc_act": self.reordered, "checkpoint_format": self.library}
            return common | {"quant_method": "gptq"} | own
        weights = {"type": "int", "num_bits": self.bits, "symmetric": self.symmetric}
        weights |= {"strategy": "group", "group_size": self.group} if self.group else {"strategy": "channel"}
        weights |= {"actorder": "group"} if self.reordered else {}
        return compressed_config("int-quantized" if self.library == "int8" else "pack-quantized", weights)


@dataclass(frozen=True)
class Fp8:
    library: str  # "compressed-tensors", "modelopt" or "fp8"
    block: tuple[int, int] = (0, 0)

    def quantize(self, weight, seed=0):
        scales, spread = by_block(weight, self.block, lambda b: (b.abs().amax((1, 3)) / 448).bfloat16())
        codes = (weight / spread).clamp(-448, 448).to(E4M3)
        if self.block == (0, 0):  # these go with static activation scales
            shape = (1,) if self.library == "compressed-tensors" else ()
            parts = {"weight_scale": scales.float().view(shape), "input_scale": torch.full(shape, 0.05)}
        else:
            parts = {"weight_scale_inv" if self.library == "fp8" else "weight_scale": scales}
        return parts | {"weight": codes}, codes.float() * spread

    def config(self):
        if self.library == "modelopt":
            return modelopt_config("FP8" if self.block == (0, 0) else "FP8_PER_CHANNEL_PER_TOKEN")
        if self.library == "fp8":
            return {"quant_method": "fp8", "weight_block_size": list(self.block) if self.block[1] else None}
        strategy = {(0, 0): "tensor", (1, 0): "channel"}.get(self.block, "block")
        weights = {"type": "float", "num_bits": 8, "strategy": strategy}
        weights |= {"block_structure": list(self.block)} if strategy == "block" else {}
        return compressed_config("float-quantized", weights)


@dataclass(frozen=True)
class Nvfp4:
    library: str  # "compressed-tensors" or "modelopt"

    def quantize(self, weight, seed=0):
        factor = weight.abs().max() / (6 * 448)
        scales, spread = by_block(
            weight, (1, 16), lambda b: (b.abs().amax((1, 3)) / 6 / factor).clamp(2**-6, 448).to(E4M3)
        )
        steps = weight / (spread * factor)
        codes = torch.bucketize(steps.abs(), (E2M1[:7] + E2M1[1:8]) / 2) + 8 * (steps < 0)
        packed = (codes[:, 0::2] | codes[:, 1::2] << 4).byte()
        if self.library == "modelopt":
            parts = {"weight": packed, "weight_scale_2": factor, "input_scale": torch.tensor(0.01)}
        else:
            parts = {"weight_packed": packed, "weight_global_scale": 1 / factor.view(1)}
            parts |= {"input_global_scale": torch.tensor([100.0])}
        return parts | {"weight_scale": scales}, E2M1[codes] * spread * factor

    def config(self):
        if self.library == "modelopt":
            return modelopt_config("NVFP4")
        weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        return compressed_config("nvfp4-pack-quantized", weights)


def compressed_config(form, weights):
    group = {"targets": ["Linear"], "weights": weights, "format": form}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": form,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*router"],
    }


def modelopt_config(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*.router*"]}


CT = "compressed-tensors"
FORMATS = {
    "w4a16": Integers(CT),
    "w4a16-g128-asymmetric": Integers(CT, group=128, symmetric=False),
    "w4a16-g128-actorder": Integers(CT, group=128, reordered=True),
    "w4a16-channel-asymmetric": Integers(CT, group=0, symmetric=False),
    "w8a16-channel": Integers(CT, bits=8, group=0),
    "w8a16-g64-asymmetric": Integers(CT, bits=8, group=64, symmetric=False),
    "w8a8": Integers("int8", bits=8, group=0),
    "w8a8-asymmetric": Integers("int8", bits=8, group=0, symmetric=False),
    "fp8-tensor": Fp8(CT),
    "fp8-channel": Fp8(CT, (1, 0)),
    "fp8-block": Fp8(CT, (128, 128)),
    "nvfp4": Nvfp4(CT),
    "modelopt-fp8": Fp8("modelopt"),
    "modelopt-fp8-channel": Fp8("modelopt", (1, 0)),
    "modelopt-nvfp4": Nvfp4("modelopt"),
    "transformers-fp8": Fp8("fp8"),
    "transformers-fp8-block": Fp8("fp8", (128, 128)),
    "awq": Integers("awq", group=64, symmetric=False),
    "gptq": Integers("gptq", group=128),
    "gptq-actorder-asymmetric": Integers("gptq", group=64, symmetric=False, reordered=True),
    "gptq-8-bit-asymmetric": Integers("gptq", bits=8, symmetric=False),
    "gptq-v2-channel": Integers("gptq_v2", group=0, symmetric=False),
}


def load_oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    )


@torch.no_grad()
def export(source, target, form, *, choose=None, config=None, fused=None, seed=lambda module: 0):
    """Quantize the model in `source`, and return transformers' model of the weights that result.

    `choose(module)` may give each module its own format, or None. `seed(module)` draws its activation order.
    Experts go one by one, unless `fused(stack, part)` names the tensors of whole stacks.
    """
    choose = choose or (lambda module: None if any(name in module for name in PLAIN) else form)
    oracle, tensors = load_oracle(source), {}

    def quantize(module, weight):
        if (own := choose(module)) is None:
            return {"weight": weight.clone()}
        parts, values = own.quantize(weight, seed(module))
        weight.copy_(values)
        return parts

    def add(module, weight):
        tensors.update({f"{module}.{name}": part for name, part in quantize(module, weight).items()})

    for name, weight in oracle.state_dict().items():
        if weight.ndim == 1:
            tensors[name] = weight
        elif weight.ndim == 2:
            if name != "lm_head.weight" or not oracle.config.tie_word_embeddings:
                add(name.removesuffix(".weight"), weight)
        elif fused:
            experts = [quantize(name, expert) for expert in weight]
            tensors |= {fused(name, part): torch.stack([own[part] for own in experts]) for part in experts[0]}
        else:
            parent, _, stack = name.rpartition(".")
            names = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for index, expert in enumerate(weight):
                for own, share in zip(names, expert.chunk(len(names)), strict=True):
                    add(f"{parent}.{index}.{own}", share)

    save(target, tensors, json.loads(Path(source, "config.json").read_text()), config or form.config())
    return oracle


def save(folder, tensors, config, quantization):
    folder.mkdir(exist_ok=True)
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


# The names of whole stacks of experts, for `export`.
def underscored(stack, part):
    """compressed-tensors' parts in place of "weight": gate_up_proj_packed, gate_up_proj_scale."""
    return stack + part.removeprefix("weight") if part.startswith("weight") else f"{stack}_{part}"


def suffixed(stack, part):
    """ModelOpt's: gate_up_proj, gate_up_proj_weight_scale."""
    return re.sub("_weight$", "", f"{stack}_{part}")


def dotted(stack, part):
    return f"{stack}.{part}"
