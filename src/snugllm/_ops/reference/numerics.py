"""The arithmetic that several ops share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from snugllm._config.model.spec import Activation

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def widen(x: Tensor) -> Tensor:
    """Lift 16-bit values to float32. Float64 stays, so that the same code serves as an oracle."""
    return x.float() if x.element_size() < 4 else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the cost of a dispatch where there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Normalise the last dim. The result is left wide, for the caller to round once."""
    x = widen(x)
    return torch.rms_norm(x, x.shape[-1:], None if weight is None else cast(weight, x.dtype), eps)


def scaled_beside(rows: Tensor, scale: float, beside: Tensor | None) -> Tensor:
    """What `Ops.embed` does to the rows that it has taken, in place where it can."""
    rows = rows if scale == 1 else rows.mul_(scale)
    return rows if beside is None else torch.cat([rows, beside], dim=1)
