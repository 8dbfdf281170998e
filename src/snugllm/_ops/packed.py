"""The one layout of quantized weights. Every checkpoint's scheme is turned into it at load."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

WeightCode = Literal["uint2", "uint4", "uint8", "e2m1", "e4m3", "iq3", "iq4", "nf4", "fp4"]

# What `words` has for each column.
CODE_BITS = {"uint2": 2, "uint4": 4, "uint8": 8, "e2m1": 4, "e4m3": 8, "iq3": 2, "iq4": 4, "nf4": 4, "fp4": 4}
# Each has an entry for every row and every run of so many columns.
RUN_TABLES = ("scales", "zeros", "mins", "high_bits", "block_scales", "block_mins")
ROW_TENSORS = ("words", *RUN_TABLES, "row_scales")


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix [rows, columns], or a stack of them with the experts in a leading dim of every tensor.

        weight[r, column_order[c]] = (code[r, c] - zeros[r, g]) * scales[r, g] * row_scales[r], g = c // group

    An absent scale is 1. Absent zeros are an integer code's midpoint, and 0 for a float.

    A word holds consecutive codes of one row. Bytes are in order. Of 4-bit codes, code j is at bit
    `4 * (j // 2) + 16 * (j % 2)`, so that one mask picks two neighbours as the halves of a register. Narrower
    codes share those nibbles, each run of eight `bits` above the last. So one shift lines up a run's
    high bits with its codes.

    GGUF's types have more parts. `high_bits` go on top of the codes. Some subtract a min and not the
    midpoint, and most quantize their scales and mins in turn, against a float16 for each block b of groups:

        weight[r, c] = code[r, c] * scales[r, g] * block_scales[r, b] - mins[r, g] * block_mins[r, b]

    An iq4, nf4 or fp4 code is an index into 16 levels. An iq3 code has 9 bits, and picks the magnitudes of
    four weights: its low byte is in `words`, and the weights' signs are the `high_bits`. See codebooks.py.
    The two narrowest types keep something more in the upper half of each scale: Q2_K the group's min, and
    iq3 the ninth bits of the group's codes.
    """

    code: WeightCode
    words: Tensor  # int32 [rows, columns * bits / 32]
    group: int = 0  # columns that share a scale; the last group may be short. 0 where there are no `scales`
    scales: Tensor | None = None  # [rows, groups]: 16-bit floats; e4m3 in uint8 for e2m1; integers in blocks
    zeros: Tensor | None = None  # uint8 [rows, groups]
    row_scales: Tensor | None = None  # float32 [rows]
    column_order: Tensor | None = None  # int32 [columns]
    mins: Tensor | None = None  # like `scales`
    high_bits: Tensor | None = None  # int32 [rows, columns * (1 or 2) / 32], packed like `words`
    block_scales: Tensor | None = None  # float16 [rows, blocks]
    block_mins: Tensor | None = None
    eight_bit_inputs: bool = False  # a product may round its inputs to `code`, as the checkpoint expects

    def __post_init__(self) -> None:
        # In memory, one group's scales for neighbouring rows lie together, which is how kernels want them.
        # So do the words of 2-bit codes.
        for name in ("words", *RUN_TABLES) if self.bits == 2 else RUN_TABLES:
            if (by_row := getattr(self, name)) is not None:
                object.__setattr__(self, name, by_row.mT.contiguous().mT)

    @property
    def bits(self) -> int:
        return CODE_BITS[self.code]

    @property
    def high_width(self) -> int:
        """The bits that `high_bits` has for each column."""
        return 0 if self.high_bits is None else self.high_bits.shape[-1] * 32 // self.shape[-1]

    @property
    def block(self) -> int:
        """The columns that share a block scale."""
        return 0 if self.block_scales is None else self.shape[-1] // self.block_scales.shape[-1]

    @property
    def midpoint(self) -> int:
        """What an integer code without `zeros` counts from."""
        has_mins = self.mins is not None or self.block_mins is not None
        return 0 if has_mins else 1 << (self.bits + self.high_width - 1)

    @property
    def is_int8_by_row(self) -> bool:
        """Whether it is symmetric int8, with a scale for each row and nothing else."""
        is_bare = self.row_tensors.keys() == {"words", "row_scales"} and self.column_order is None
        return self.code == "uint8" and is_bare

    @property
    def row_tensors(self) -> dict[str, Tensor]:
        """By field, those that have an entry for each row."""
        return {name: tensor for name in ROW_TENSORS if (tensor := getattr(self, name)) is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits)


Matrix = Tensor | PackedMatrix
