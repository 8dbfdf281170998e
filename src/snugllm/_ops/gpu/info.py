"""What the kernels need to know about the GPU they run on."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

# Triton's interpreter runs kernels on the CPU. It knows no inline assembly, and no arithmetic in bfloat16.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

LOG2_E = math.log2(math.e)  # scores are kept in base 2, which the hardware exponentiates in one step
RESERVED_PER_BLOCK = 1024  # bytes of shared memory that the driver takes


@dataclass(frozen=True)
class GpuInfo:
    """The defaults describe an H100."""

    capability: int = 90
    multiprocessors: int = 132
    shared_memory: int = 227 * 1024  # the most that one program may use
    scratch_bytes: int = 2**28  # the most of a matrix or a context to unpack into 16 bits at once

    @staticmethod
    def of(device: torch.device) -> "GpuInfo":
        if device.type != "cuda":
            return GpuInfo()
        found: Any = torch.cuda.get_device_properties(device)
        return GpuInfo(
            found.major * 10 + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
        )

    @property
    def hopper(self) -> bool:
        return self.capability // 10 == 9

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch: a kernel may start up while the one before it drains."""
        return self.capability >= 90 and not INTERPRETED


# Triton's own versions of these two take microseconds a call, and a launch makes several calls.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def dot(a, b, acc):
    """`acc + a @ b`, accumulated in float32."""
    if INTERPRETED:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def rounded(x, dtype: tl.constexpr, SATURATE: tl.constexpr = True):
    """Narrow float32 to the nearest value of `dtype`, saturating where float16 would overflow."""
    if SATURATE and dtype == tl.float16:
        x = tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own cast truncates
        bits = x.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.constexpr_function
def padded(width, least=1):
    """Triton's tiles are powers of two."""
    return triton.next_power_of_2(max(width, least))
