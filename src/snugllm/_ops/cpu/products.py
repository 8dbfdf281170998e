"""The reference ops, with the fastest matrix products that PyTorch has on a CPU."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional

from snugllm._ops.packed import Matrix, PackedMatrix
from snugllm._ops.reference import ReferenceOps
from snugllm._ops.reference.packed import dequantize, group_factors, map_rows, unpack_codes

_HALF_RESOLUTION = 2.0**-25  # float16 holds the tiniest bfloat16 weights to within this, and the rest exactly
_BLOCK_WEIGHTS = 2**20  # a block this size stays in the CPU's cache while it is converted and used
_ROWS_WORTH_WIDENING = 4
_INT4_GROUPS = (32, 64, 128, 256)  # those that torch's kernel takes

Product = Callable[[Tensor], Tensor]


class CpuOps(ReferenceOps):
    """Weights must not change once they have been used.

    A CPU takes many times longer to unpack a quantized matrix than to multiply by it. So each gets a copy in
    a faster form, while `spare_bytes` last.
    """

    copies_weights = True

    def __init__(self, spare_bytes: float = math.inf) -> None:
        self._spare_bytes = spare_bytes
        self._products: dict[tuple[int, tuple[int, ...], torch.dtype], tuple[PackedMatrix, Product]] = {}
        self._has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
        self._native_types = _native_16_bit_types()
        # The weight is kept beside its packed copy, so that no other tensor can come to have its address.
        self._packed: dict[tuple[int, torch.Size], tuple[Tensor, torch.ScriptObject | None]] = {}

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        product: Tensor
        if isinstance(weight, PackedMatrix):
            product = self._packed_product(weight, x.dtype)(x)
        elif weight.dtype is torch.float32:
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

    def _packed_product(self, matrix: PackedMatrix, dtype: torch.dtype) -> Product:
        key = matrix.words.data_ptr(), matrix.shape, dtype
        if key not in self._products:
            self._products[key] = matrix, self._fastest_product(matrix, dtype)
        return self._products[key][1]

    def _fastest_product(self, matrix: PackedMatrix, dtype: torch.dtype) -> Product:
        rows, columns = matrix.shape
        tiled = matrix.group in _INT4_GROUPS and columns % matrix.group == 0 and rows % 16 == 0
        four_bits = matrix.code == "uint4" and matrix.high_bits is None
        if four_bits and dtype is torch.bfloat16 and tiled:  # it is slow in the other dtypes
            if self._reserve(matrix.words.nbytes + 4 * rows * columns // matrix.group):
                return _int4_product(matrix)
        elif self._reserve(rows * columns * dtype.itemsize):
            weight = torch.empty(rows, columns, dtype=dtype)
            for block, packed in zip(_blocks(weight), _packed_blocks(matrix), strict=True):
                block.copy_(dequantize(packed, dtype))
            return partial(self.linear if dtype is not torch.float32 else functional.linear, weight=weight)
        return partial(_unpacking_product, _packed_blocks(matrix))

    def _reserve(self, size: int) -> bool:
        if fits := size <= self._spare_bytes:
            self._spare_bytes -= size
        return fits

    def _packed_copy(self, weight: Tensor) -> torch.ScriptObject | None:
        """Weights that came from a 16-bit checkpoint are read as 16 bits, and still multiplied in float32.

        That halves the memory traffic, which is what limits decoding.
        """
        key = weight.data_ptr(), weight.shape
        if key not in self._packed:
            packs = self._has_fbgemm and all(map(_fits_float16, _blocks(weight)))
            self._packed[key] = weight, torch.ops.quantized.linear_prepack_fp16(weight) if packs else None
        return self._packed[key][1]


def _blocks(weight: Tensor) -> tuple[Tensor, ...]:
    return torch.split(weight, max(_BLOCK_WEIGHTS // weight.shape[1], 1))


def _packed_blocks(matrix: PackedMatrix) -> list[Matrix]:
    rows, columns = matrix.shape
    step = max(_BLOCK_WEIGHTS // columns, 1)
    return [map_rows(matrix, itemgetter(slice(start, start + step))) for start in range(0, rows, step)]


def _unpacking_product(blocks: list[Matrix], x: Tensor) -> Tensor:
    wide = x.float()
    return torch.cat([functional.linear(wide, dequantize(block, torch.float32)) for block in blocks], dim=-1)


def _int4_product(matrix: PackedMatrix) -> Product:
    """torch's kernel, whose weights are `(code - 8) * scale + offset`."""
    scales, mins = group_factors(matrix)
    assert scales is not None
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(unpack_codes(matrix.words, 4).int(), 1)
    offsets = (8 - (matrix.midpoint if matrix.zeros is None else matrix.zeros.float())) * scales
    if mins is not None:
        offsets -= mins
    factors = torch.stack([scales.T, offsets.T], dim=-1).bfloat16()

    def product(x: Tensor) -> Tensor:
        x = x.contiguous() if matrix.column_order is None else x.index_select(1, matrix.column_order)
        result: Tensor = torch.ops.aten._weight_int4pack_mm_for_cpu(x, codes, matrix.group, factors)
        return result

    return product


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
