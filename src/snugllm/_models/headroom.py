"""Keeps Gemma 4 within float16, whose largest value is 65,504.

Its norm weights reach a thousand, and a gated MLP multiplies two results of that size. But every branch ends
in a norm, which undoes any factor. So a branch may run on an input that is *shrunk* by a power of two, which
is exact and costs nothing. Only two things must follow suit: the gate, whose activation needs its true
input, and the eps of the norm at the end.
"""

import math

from torch import Tensor

from snugllm._ops.packed import Matrix

_LARGEST_NORM_WEIGHT = 4
_MOST_HALVINGS = 10  # with more, a gate's weights could overflow instead


def shrink(norm: Tensor) -> float:
    """Scale a norm's weights down in place, if they are large. Returns the factor."""
    _, halvings = math.frexp(norm.abs().max().item() / _LARGEST_NORM_WEIGHT)
    factor = 0.5 ** min(max(halvings, 0), _MOST_HALVINGS)
    norm.mul_(factor)
    return factor


def restore_gate(gate_up: Matrix, width: int, shrunk: float) -> None:
    """Make the first `width` rows give their true results from a shrunk input, in place."""
    if isinstance(gate_up, Tensor):
        gate_up[..., :width, :] /= shrunk
    elif gate_up.row_scales is not None:
        gate_up.row_scales[..., :width] /= shrunk
    else:
        assert gate_up.scales is not None
        gate_up.scales[..., :width, :] /= shrunk
