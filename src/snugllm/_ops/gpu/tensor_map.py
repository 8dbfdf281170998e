"""Describes a matrix to Hopper's tensor memory accelerator (TMA). See tensor_map.cuh."""

from typing import NamedTuple

from torch import Tensor

MOST_BOX_SIDE = 256  # the driver refuses more


class TensorMap(NamedTuple):
    """Sizes are in 16-bit units, whatever the matrix holds."""

    address: int
    height: int
    width: int
    box_height: int
    box_width: int
    swizzled: bool  # for boxes that are 64 or 128 bytes wide

    @staticmethod
    def of(matrix: Tensor, box_height: int, box_bytes: int, swizzled: bool) -> "TensorMap":
        """Of a contiguous tensor. A stack of matrices is taken for one."""
        height, width = matrix.numel() // matrix.shape[-1], matrix.shape[-1] * matrix.element_size() // 2
        return TensorMap(matrix.data_ptr(), height, width, box_height, box_bytes // 2, swizzled)


NO_MAP = TensorMap(0, 0, 0, 0, 0, False)  # for a parameter that the kernel does not use
