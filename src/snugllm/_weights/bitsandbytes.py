"""bitsandbytes' matrices: reading those of a checkpoint, and making its NF4 from plain ones.

Its 4-bit blocks run through the flattened matrix, and each is scaled by its largest magnitude, or *absmax*.
With double quantization, those are 8-bit codes in turn: `nested_quant_map[code] * nested_absmax + offset`.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from snugllm._config.model.schemes import Scheme
from snugllm._errors import ConfigError
from snugllm._ops.codebooks import FLOAT_LEVELS
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference.packed import pack_codes
from snugllm._weights.matrices import built_in_runs
from snugllm._weights.storage import Shape


def by_rows(
    module: str, scheme: Scheme, shape: Shape, parts: Mapping[str, Tensor]
) -> tuple[Scheme, dict[str, Tensor]]:
    """A module's `stored_parts` as rows of codes and their scales, which is how other libraries have them."""
    try:
        if scheme.bits == 8:
            if "weight_format" in parts and parts["weight_format"].any():
                raise ValueError("its codes are tiled for one kind of GPU")
            return scheme, {"weight": parts["weight"], "weight_scale": parts["SCB"].float() / 127}
        state = json.loads(parts[f"{scheme.storage}_state"].numpy().tobytes())
        group = math.gcd(state["blocksize"], scheme.block[1], shape[-1])  # a block may span two rows
        scales = _spread(_absmax(parts, state), state["blocksize"] // group, math.prod(shape) // group)
        octets = parts["weight"].flatten().view(torch.uint8).view(*shape[:-1], shape[-1] // 2)
    except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot read bitsandbytes' {module} ({type(error).__name__}: {error}). "
            "Save it again with a recent bitsandbytes, or use the 16-bit original."
        ) from error
    low_first = octets << 4 | octets >> 4
    return replace(scheme, block=(1, group)), {"weight": low_first, "weight_scale": scales}


def _absmax(parts: Mapping[str, Tensor], state: Mapping[str, int]) -> Tensor:
    absmax = parts["absmax"].flatten()
    if absmax.dtype is not torch.uint8:
        return absmax.float()
    factors = _spread(parts["nested_absmax"].flatten().float(), state["nested_blocksize"], len(absmax))
    return parts["nested_quant_map"].float()[absmax.int()] * factors + state["nested_offset"]


def _spread(values: Tensor, each: int, length: int) -> Tensor:
    if len(values) != -(-length // each):
        raise ValueError("its scales do not match its blocks")
    return values[torch.arange(length) // each]


def quantize_nf4(weight: Tensor, group: int) -> PackedMatrix:
    """Round to the nearest level, as bitsandbytes does."""
    levels, columns = torch.tensor(FLOAT_LEVELS["nf4"], device=weight.device), weight.shape[-1]

    def build(run: slice) -> PackedMatrix:
        padded = functional.pad(weight[run].float(), (0, -columns % group))
        blocks = padded.view(*padded.shape[:-1], -1, group)
        scales = blocks.abs().amax(-1)
        scaled = blocks / scales.clamp(min=torch.finfo(torch.float32).tiny)[..., None]
        codes = torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, out_int32=True).byte()
        words = pack_codes(codes.flatten(-2)[..., :columns], 4)
        return PackedMatrix("nf4", words, group, scales.to(weight.dtype))

    return built_in_runs(weight.shape, build)
