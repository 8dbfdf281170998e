"""The types in which GGUF stores a tensor. A row is a run of blocks, each with its own scales."""

from typing import NamedTuple


class TensorType(NamedTuple):
    name: str
    weights: int  # in a block
    stored_bytes: int  # of a block in the file
    loaded_bytes: int  # in memory, where each 6-bit scale has a byte to itself
    bits: int  # of one code

    @property
    def quantized(self) -> bool:
        return self.weights > 1


# By ggml's number for each.
SUPPORTED = {
    0: TensorType("F32", 1, 4, 4, 32),
    1: TensorType("F16", 1, 2, 2, 16),
    30: TensorType("BF16", 1, 2, 2, 16),
    2: TensorType("Q4_0", 32, 18, 18, 4),
    3: TensorType("Q4_1", 32, 20, 20, 4),
    6: TensorType("Q5_0", 32, 22, 22, 5),
    7: TensorType("Q5_1", 32, 24, 24, 5),
    8: TensorType("Q8_0", 32, 34, 34, 8),
    10: TensorType("Q2_K", 256, 84, 84, 2),
    11: TensorType("Q3_K", 256, 110, 114, 3),
    12: TensorType("Q4_K", 256, 144, 148, 4),
    13: TensorType("Q5_K", 256, 176, 180, 5),
    14: TensorType("Q6_K", 256, 210, 210, 6),
    21: TensorType("IQ3_S", 256, 110, 114, 3),
    20: TensorType("IQ4_NL", 32, 18, 18, 4),
    23: TensorType("IQ4_XS", 256, 136, 138, 4),
}
UNSUPPORTED = {
    **{9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 22: "IQ2_S"},
    **{24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8"},
    **{33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0"},
    43: "F8_E4M3",
}
QUANTIZED = {own.name: own for own in SUPPORTED.values() if own.quantized}
