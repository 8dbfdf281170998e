"""A product as the CUDA kernels are compiled for it. This is the Python side of weights.cu."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.codebooks import FLOAT_LEVELS, codebook
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.packed import ROW_TENSORS, Matrix, PackedMatrix

# The codes that a lane takes at a time. Both tables are in the order of the kernels' enums.
_LANE_CODES = {
    "uint2": 32,
    "iq3": 32,
    "iq4": 32,
    "uint4": 32,
    "e2m1": 32,
    "nf4": 32,
    "fp4": 32,
    "uint8": 16,
    "e4m3": 16,
    "plain": 8,
}
ACTIVATIONS = (None, "gelu_tanh", "silu")
_ONE_GROUP = 2**20
_NARROW = ("uint2", "iq3")
_CODEBOOK_BYTES = 2048
_SMALL_BYTES = 2**24


@dataclass(frozen=True)
class Problem:
    """All that a kernel is compiled for, but its shape."""

    inputs: int
    outputs: int
    bfloat: bool
    activation: Activation | None
    experts: int = 0
    pairs_per_input: int = 1
    code: str = "plain"
    group: int = _ONE_GROUP
    has_scales: bool = False
    has_zeros: bool = False
    has_row_scales: bool = False
    bfloat_scales: bool = False
    high_width: int = 0
    block: int = _ONE_GROUP
    has_mins: bool = False
    has_block_scales: bool = False
    has_block_mins: bool = False

    @staticmethod
    def of(
        matrix: Matrix, dtype: torch.dtype, activation: Activation | None, pairs_per_input: int = 1
    ) -> "Problem":
        *experts, rows, columns = matrix.shape
        outputs = rows // (2 if activation else 1)
        sizes = columns, outputs, dtype == torch.bfloat16, activation, sum(experts), pairs_per_input
        if not isinstance(matrix, PackedMatrix):
            return Problem(*sizes)
        tables = matrix.row_tensors.keys() - {"words", "high_bits"}
        present: dict[str, Any] = {f"has_{name}": True for name in tables}
        return Problem(
            *sizes,
            code=matrix.code,
            group=matrix.group if 0 < matrix.group < columns else _ONE_GROUP,
            bfloat_scales=matrix.scales is not None and matrix.scales.dtype is torch.bfloat16,
            high_width=matrix.high_width,
            block=matrix.block or _ONE_GROUP,
            **present,
        )

    @property
    def sources(self) -> list[Path]:
        """The files that know the format."""
        converts_scales = self.has_scales and self.code != "e2m1" and self.bfloat_scales != self.bfloat
        in_parts = self.high_width or self.has_mins or self.has_block_scales or self.code in (*_NARROW, "iq4")
        codes = ("bit_fields.cu", "block_codes.cu") if converts_scales or in_parts else ("codes.cu",)
        if self.code in FLOAT_LEVELS:
            codes = ("level_codes.cu",)
        return [Path(__file__).with_name(name) for name in ("weights.cu", *codes)]

    def runs_on(self, gpu: GpuInfo) -> bool:
        whole_copies = self.inputs % 32 == 0 and self.outputs % 16 == 0
        whole_groups = self.group >= 16 and self.group.bit_count() == 1
        return self.code in _LANE_CODES and gpu.capability >= 75 and whole_copies and whole_groups

    @property
    def rows(self) -> int:
        """Of the matrix: with an activation, a gate and an up row for each output."""
        return self.outputs * (2 if self.activation else 1)

    @property
    def matrix_bytes(self) -> int:
        """Of one matrix's codes."""
        return self.rows * self.inputs // self.lane_codes * 16

    @property
    def small(self) -> bool:
        """Whether reading the matrix takes hardly longer than starting a kernel does."""
        return self.matrix_bytes <= _SMALL_BYTES

    @property
    def lane_codes(self) -> int:
        return _LANE_CODES[self.code]

    @property
    def four_bit(self) -> bool:
        """Whether a lane takes its codes as it takes 4-bit ones, so that the same shapes suit it."""
        return self.lane_codes == 32

    @property
    def narrow(self) -> bool:
        """Whether the codes are stored like scales, and not row by row."""
        return self.code in _NARROW

    @property
    def step(self) -> int:
        """The columns that a quad of lanes unpacks at a time."""
        return 4 * self.lane_codes

    def tile_bytes(self, rows: int, depth: int) -> int:
        """The size of a WeightTile."""
        scale_bytes = 1 if self.code == "e2m1" or (self.has_block_scales and self.code != "iq3") else 2
        narrow = self.narrow
        tables = (
            (narrow, 16, 4),
            (self.has_scales, self.group, scale_bytes),
            (self.has_zeros, self.group, 1),
            (self.has_mins, self.group, scale_bytes),
            (self.high_width, 32 // max(self.high_width, 1), 4),
            (self.has_block_scales, self.block, 2),
            (self.has_block_mins, self.block, 2),
        )
        size = (1 if narrow else rows * depth // self.lane_codes) * 16
        size += _CODEBOOK_BYTES if self.code == "iq3" else 16
        for present, run, entry_bytes in tables:
            size += cdiv(depth, run) * (cdiv(rows * entry_bytes, 32) | 1) * 32 if present else 16
        return cdiv(size, 128) * 128

    def constants(self) -> dict[str, int]:
        fields = asdict(self)
        fields["code_index"] = list(_LANE_CODES).index(fields.pop("code"))
        fields["activation"] = ACTIVATIONS.index(self.activation)
        if self.code in FLOAT_LEVELS:
            levels = torch.tensor(
                FLOAT_LEVELS[self.code], dtype=torch.bfloat16 if self.bfloat else torch.half
            )
            words = levels.view(torch.uint8).view(-1, 2).T.contiguous().view(torch.int32).tolist()
            for half, own in zip(("low", "high"), words, strict=True):
                fields |= {f"{half}_{index}": word for index, word in enumerate(own)}
        return {name.upper(): value for name, value in fields.items()}


def tables_of(matrix: Matrix) -> tuple[Tensor | None, ...]:
    """The kernels' `Tables`."""
    if not isinstance(matrix, PackedMatrix):
        return matrix, *[None] * len(ROW_TENSORS)
    return *(getattr(matrix, name) for name in ROW_TENSORS), codebook(matrix.code, matrix.words.device)
