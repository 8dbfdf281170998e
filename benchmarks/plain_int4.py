"""Runs `snugllm check` on a CPU with int4 made as vLLM makes it, for comparison. Takes the same arguments.

That recipe is a Hadamard rotation, a step from the row's minimum and maximum, and a 4-bit zero point.
"""

import sys
from unittest.mock import patch

import torch

from snugllm._cli import main
from snugllm._config.cache_formats import MIN_SCALE
from snugllm._ops.reference import codec
from snugllm._runner import torch_runner


def encode_plainly(rows, bits):
    least, most = rows.aminmax(dim=-1, keepdim=True)
    step = ((most - least) / 15).clamp(min=MIN_SCALE).bfloat16().float()
    zero = (-least / step).round().clamp(0, 15)
    codes = ((rows / step).round() + zero).clamp(0, 15).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, codec._scale_bits(step, -zero * step)


if __name__ == "__main__":
    with patch.object(codec, "_encode_nibbles", encode_plainly), patch.object(torch_runner, "calibrate"):
        sys.exit(main(["check", *sys.argv[1:], "--device", "cpu", "--kv-cache-dtype", "int4_per_token_head"]))
