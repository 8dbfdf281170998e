"""Rope frequencies under each scaling scheme, and the context length that each one allows.

Models were trained with float32 frequencies, and at position 100,000 their last bit is worth a hundredth
of a radian. So the arithmetic here is float32 too.
"""

import math

import numpy as np
from numpy.typing import NDArray

from snugllm._config.model.fields import Fields
from snugllm._config.model.spec import RopeSpec

Floats = NDArray[np.floating]

_SCHEMES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def read_rope(
    rope: Fields, head_dim: int, trained_length: int, max_model_len: int | None
) -> tuple[RopeSpec, int]:
    """A layer's rope, and the most positions it serves. `trained_length` is max_position_embeddings."""
    scheme = rope.choice("rope_type", _SCHEMES, "default")
    base = rope.number("rope_theta")
    if base <= 1:
        raise rope.invalid("rope_theta", "above 1")
    turned = int(head_dim * rope.number("partial_rotary_factor", 1.0))
    if not 0 < turned <= head_dim or turned % 2:
        raise rope.invalid("partial_rotary_factor", f"a share of {head_dim} dims that is an even count")

    # Proportional rope keeps the fastest pairs of a whole head; the others treat `turned` dims as the head.
    span = head_dim if scheme == "proportional" else turned
    exponents = np.arange(0, turned, 2, dtype=np.float32) / span
    periods = (base ** exponents.astype(np.float64)).astype(np.float32)  # positions per radian
    original = rope.count(_ORIGINAL_LENGTH, trained_length, least=2)
    frequencies: Floats = 1 / periods
    amplitude, length = 1.0, trained_length

    # "dynamic" changes nothing up to the trained length. Beyond it, cached keys would go stale.
    if scheme in ("linear", "proportional"):
        factor = rope.number("factor", 1.0 if scheme == "proportional" else None)
        frequencies, length = frequencies / factor, int(trained_length * factor)
    elif scheme == "llama3":
        frequencies = _llama3(rope, frequencies, original)
    elif scheme == "yarn":
        factor = rope.number("factor", trained_length / original)
        frequencies = _yarn(rope, periods, base, factor, original)
        amplitude = rope.number("attention_factor", _yarn_amplitude(rope, factor))
        length = int(original * factor)
    elif scheme == "longrope":
        # One set of factors serves a whole run, as cached keys cannot be turned again.
        long = max_model_len is not None and max_model_len > original
        stretch = rope.numbers("long_factor" if long else "short_factor", len(periods))
        frequencies = 1 / (np.array(stretch, np.float32) * periods)
        factor = max(rope.number("factor", trained_length / original), 1.0)
        amplitude = rope.number("attention_factor", math.sqrt(1 + math.log(factor, original)))
        length = trained_length if long else min(original, trained_length)
    return RopeSpec(tuple(frequencies.tolist()), span // 2, amplitude), length


def _llama3(rope: Fields, frequencies: Floats, original: int) -> Floats:
    """Slow the pairs that turn few times in the original context, keep the fast ones, and blend between."""
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many <= few:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    turns = original / (2 * math.pi / frequencies)
    kept = np.clip((turns - few) / (many - few), 0, 1)
    return (1 - kept) * frequencies / rope.number("factor") + kept * frequencies


def _yarn(rope: Fields, periods: Floats, base: float, factor: float, original: int) -> Floats:
    """The same idea as Llama 3's, with a blend that is linear in the pair's index."""
    pairs = len(periods)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), base)

    first = pair_that_turns(rope.number("beta_fast", 32))
    last = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    blended: Floats = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    return blended


def _yarn_amplitude(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
