"""How one row (a token's key or value, for one head) is stored."""

from dataclasses import dataclass, replace
from typing import Literal

from snugllm._errors import ConfigError

Code = Literal["float32", "bfloat16", "float16", "e4m3", "e5m2", "uint8", "uint4", "uint3"]

SCALE_BYTES = 4
_BITS: dict[Code, int] = {
    "float32": 32, "bfloat16": 16, "float16": 16, "e4m3": 8, "e5m2": 8, "uint8": 8, "uint4": 4, "uint3": 3,
}  # fmt: skip


@dataclass(frozen=True)
class CacheFormat:
    """A row is a run of codes and, where `scaled`, four bytes that say what the codes mean.

    - Float codes with no scale are the values themselves, saturated at the type's largest finite one.
    - Scaled e4m3 codes are `value / scale`, with a float32 `scale = max|value| / 448`.
    - Integer codes stand for `code * step + low`. The four bytes hold `step` and then `low`, both bfloat16.
      - With 8 bits, `low` is the row's minimum rounded down and `step` is `(max - low) / 255` rounded up,
        so no code is clipped.
      - With fewer, the codes come from a grid over the middle `COVERS[bits]` of the row's range. Then `step`
        and `low` are fitted to them, so that the error has no mean and no part along the row itself.
        The even dim is a byte's low nibble.
      - With 3 bits, every 32 dims are first laid out so, in four pieces of 4 bytes. Then the last piece moves
        into the others' spare bits: bit k of each of its nibbles becomes the top bit of that in piece k.

    Scales and steps are at least `MIN_SCALE`, so that a row of zeros divides safely.

    With `recent_tokens`, a request also keeps *precise copies* of a few rows, in 8 bits and the same basis.
    A query reads those for the first `SINK_TOKENS`, and for the newest `recent_tokens` up to its own.
    """

    name: str
    code: Code
    scaled: bool = False
    rotated: bool = False  # rows are turned by a randomized Hadamard matrix first, which evens out outliers
    recent_tokens: int = 0

    @property
    def precise(self) -> "CacheFormat":
        """The format of the precise copies."""
        return replace(self, name="int8_per_token_head", code="uint8", recent_tokens=0)

    @property
    def short_name(self) -> str:
        return self.name.removesuffix("_per_token_head") if self.calibrated else self.name

    @property
    def bits(self) -> int:
        return _BITS[self.code]

    @property
    def calibrated(self) -> bool:
        """Whether each head gets a basis of its own. A float's error is relative, and no basis lowers it."""
        return self.code.startswith("uint")

    @property
    def dim_grain(self) -> int:
        """A row's width is a multiple of this."""
        return 32 if self.bits == 3 else 16

    @property
    def scale_bytes(self) -> int:
        return SCALE_BYTES if self.scaled else 0

    def code_bytes(self, width: int) -> int:
        return width * self.bits // 8


MIN_SCALE = 2.0**-60
SINK_TOKENS = 16  # most heads rest much of their attention on the first few. This is one tile of the kernels
COVERS = {4: 0.94, 3: 0.78}  # by bits: a finer grid for all values is worth clipping the extremes

FORMATS = {
    fmt.name: fmt
    for fmt in (
        CacheFormat("float32", "float32"),
        CacheFormat("bfloat16", "bfloat16"),
        CacheFormat("float16", "float16"),
        CacheFormat("fp8_e4m3", "e4m3"),
        CacheFormat("fp8_e5m2", "e5m2"),
        CacheFormat("fp8_per_token_head", "e4m3", scaled=True),
        CacheFormat("int8_per_token_head", "uint8", scaled=True),
        CacheFormat("int4_per_token_head", "uint4", scaled=True, rotated=True),
        CacheFormat("int4_recent_int8", "uint4", scaled=True, rotated=True, recent_tokens=32),
        CacheFormat("int3_recent_int8", "uint3", scaled=True, rotated=True, recent_tokens=32),
    )
}

# A float32 cache comes only from "auto" with a float32 model.
FORMAT_CHOICES = ("auto", "fp8", *(name for name in FORMATS if name != "float32"))
# vLLM's TurboQuant formats, and the nearest of ours to each.
STAND_INS = {
    "turboquant_k8v4": "int4_recent_int8",
    "turboquant_4bit_nc": "int4_recent_int8",
    "turboquant_k3v4_nc": "int3_recent_int8",
    "turboquant_3bit_nc": "int3_recent_int8",
}
ACCEPTED_FORMATS = (*FORMAT_CHOICES, *STAND_INS)


def cache_format(kv_cache_dtype: str, model_dtype: str) -> CacheFormat:
    """The format that the `kv_cache_dtype` option names."""
    if kv_cache_dtype not in ACCEPTED_FORMATS:
        raise ConfigError(
            f"Unknown kv_cache_dtype {kv_cache_dtype!r}. Use one of: {', '.join(FORMAT_CHOICES)}."
        )
    return FORMATS[{"auto": model_dtype, "fp8": "fp8_e4m3", **STAND_INS}.get(kv_cache_dtype, kv_cache_dtype)]


def rotation_block(width: int) -> int:
    """A rotated row is `(row * signs) @ H / sqrt(block)`, with H block-diagonal in Sylvester blocks."""
    return width & -width


def rotation_sign(dim: int) -> int:
    """The fixed pseudo-random sign of a dim. The kernels compute the same hash."""
    mixed = (dim + 1) * 0x1E3779B1 & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D & 0xFFFFFFFF
    return -1 if mixed >> 31 else 1
