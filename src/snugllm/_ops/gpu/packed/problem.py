"""A product as the CUDA kernels are compiled for it. This is the Python side of weights.cu."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.packed import Matrix, PackedMatrix

# The codes in 16 bytes. Both tables are in the order of the kernels' enums.
_LANE_CODES = {"uint4": 32, "e2m1": 32, "uint8": 16, "e4m3": 16, "plain": 8}
_ACTIVATIONS = (None, "gelu_tanh", "silu")
_ONE_GROUP = 2**20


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

    @staticmethod
    def of(
        matrix: Matrix, dtype: torch.dtype, activation: Activation | None, pairs_per_input: int = 1
    ) -> "Problem":
        *experts, rows, columns = matrix.shape
        outputs = rows // (2 if activation else 1)
        sizes = columns, outputs, dtype == torch.bfloat16, activation, sum(experts), pairs_per_input
        if not isinstance(matrix, PackedMatrix):
            return Problem(*sizes)
        from_gguf = matrix.block or matrix.high_width or matrix.mins is not None
        other_scales = matrix.scales is not None and matrix.scales.dtype not in (dtype, torch.uint8)
        return Problem(
            *sizes,
            code="other" if from_gguf or other_scales else matrix.code,
            group=matrix.group if 0 < matrix.group < columns else _ONE_GROUP,
            has_scales=matrix.scales is not None,
            has_zeros=matrix.zeros is not None,
            has_row_scales=matrix.row_scales is not None,
        )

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
    def lane_codes(self) -> int:
        return _LANE_CODES[self.code]

    @property
    def step(self) -> int:
        """The columns that a quad of lanes unpacks at a time."""
        return 4 * self.lane_codes

    def tile_bytes(self, rows: int, depth: int) -> int:
        """The size of a WeightTile."""

        def table(present: bool, entry_bytes: int) -> int:
            return (cdiv(depth, self.group) if present else 1) * (cdiv(rows * entry_bytes, 32) | 1) * 32

        tables = table(self.has_scales, 1 if self.code == "e2m1" else 2) + table(self.has_zeros, 1)
        return cdiv(rows * depth // self.lane_codes * 16 + tables, 128) * 128

    def constants(self) -> dict[str, int]:
        fields = asdict(self)
        fields["code_index"] = list(_LANE_CODES).index(fields.pop("code"))
        fields["activation"] = _ACTIVATIONS.index(self.activation)
        return {name.upper(): value for name, value in fields.items()}


def tables_of(matrix: Matrix) -> tuple[Tensor | None, ...]:
    """The kernels' `Tables`."""
    if not isinstance(matrix, PackedMatrix):
        return matrix, None, None, None
    return matrix.words, matrix.scales, matrix.zeros, matrix.row_scales
