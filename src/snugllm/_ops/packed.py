"""The one layout of quantized weights. Every checkpoint's scheme is turned into it at load."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

WeightCode = Literal["uint4", "uint8", "e2m1", "e4m3"]


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix [rows, columns], or a stack of them with the experts in a leading dim of every tensor.

        weight[r, column_order[c]] = (code[r, c] - zeros[r, g]) * scales[r, g] * row_scales[r], g = c // group

    An absent scale is 1. Absent zeros are an integer code's midpoint (8 or 128), and 0 for a float.

    A word holds consecutive codes of one row. Bytes are in order. Of eight 4-bit codes, code j is at bit
    `4 * (j // 2) + 16 * (j % 2)`, so that one mask picks two neighbours as the halves of a register.
    """

    code: WeightCode
    words: Tensor  # int32 [rows, columns * bits / 32]
    group: int = 0  # columns that share a scale; the last group may be short. 0 where there are no `scales`
    scales: Tensor | None = None  # [rows, groups] in the model's dtype; for e2m1, uint8 that holds e4m3
    zeros: Tensor | None = None  # uint8 [rows, groups]
    row_scales: Tensor | None = None  # float32 [rows]
    column_order: Tensor | None = None  # int32 [columns]

    def __post_init__(self) -> None:
        # In memory, one group's scales for neighbouring rows lie together, which is how kernels want them.
        for name in "scales", "zeros":
            if (by_row := getattr(self, name)) is not None:
                object.__setattr__(self, name, by_row.mT.contiguous().mT)

    @property
    def bits(self) -> int:
        return 4 if self.code in ("uint4", "e2m1") else 8

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits)


Matrix = Tensor | PackedMatrix
