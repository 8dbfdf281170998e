"""The reference ops, with faster forms of those that take most of a CPU's time."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from snugllm._ops.packed import Matrix, PackedMatrix
from snugllm._ops.reference import ReferenceOps

_HALF_RESOLUTION = 2.0**-25  # float16 holds the tiniest bfloat16 weights to within this, and the rest exactly
_BLOCK_WEIGHTS = 2**20  # a block this size stays in the CPU's cache while it is converted and used
_ROWS_WORTH_WIDENING = 4


class CpuOps(ReferenceOps):
    """Weights must not change once they have been used."""

    def __init__(self) -> None:
        super().__init__()
        self._has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
        self._native_types = _native_16_bit_types()
        # The weight is kept beside its packed copy, so that no other tensor can come to have its address.
        self._packed: dict[tuple[int, torch.Size], tuple[Tensor, torch.ScriptObject | None]] = {}

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        product: Tensor
        if isinstance(weight, PackedMatrix):
            return super().linear(x, weight, bias)
        if weight.dtype is torch.float32:
            if (packed := self._packed_copy(weight)) is None:
                return super().linear(x, weight, bias)
            product = torch.ops.quantized.linear_dynamic_fp16(x, packed)
        elif weight.dtype in self._native_types or len(x) < _ROWS_WORTH_WIDENING:
            return super().linear(x, weight, bias)
        else:
            # Emulated 16-bit arithmetic is several times slower than converting the weights.
            wide = x.float()
            product = torch.cat([functional.linear(wide, block.float()) for block in _blocks(weight)], dim=-1)
        if bias is not None:
            product += bias
        return product if product.dtype is x.dtype else product.to(x.dtype)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.dtype is not torch.float32:
            return super().norm(x, weight, eps)
        # On a CPU, torch's own rms_norm takes twice as many steps.
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return (x * torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[-1]).rsqrt_()).mul_(weight)

    def _packed_copy(self, weight: Tensor) -> torch.ScriptObject | None:
        """Weights that came from a 16-bit checkpoint are read as 16 bits, and still multiplied in float32.

        That halves the memory traffic, which is what limits decoding.
        """
        key = weight.data_ptr(), weight.shape
        if key not in self._packed:
            packs = self._has_fbgemm and all(map(_fits_float16, _blocks(weight)))
            self._packed[key] = weight, torch.ops.quantized.linear_prepack_fp16(weight) if packs else None
        return self._packed[key][1]


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _blocks(weight: Tensor) -> tuple[Tensor, ...]:
    return torch.split(weight, max(_BLOCK_WEIGHTS // weight.shape[1], 1))


def _fits_float16(weight: Tensor) -> bool:
    return bool(weight.half().float().sub_(weight).abs_().max() <= _HALF_RESOLUTION)


def _native_16_bit_types() -> set[torch.dtype]:
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return set()
    supported = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return {dtype for dtype, native in supported.items() if native}
