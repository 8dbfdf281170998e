"""The gate of a gated MLP."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.info import GpuInfo, cdiv, rounded
from snugllm._ops.gpu.launch import await_inputs, launch

_TILE_ELEMENTS = 2048


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Both activations are x times a sigmoid, since (1 + tanh(y)) / 2 = sigmoid(2y)."""
    inner = x * (1.5957691216057308 + 0.07135481627260025 * x * x) if ACTIVATION == "gelu_tanh" else x
    return x / (1 + tl.exp(-inner))


@triton.jit(do_not_specialize=["count"])
def _gated_product(
    gate, gate_stride, up, up_stride, out, count, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows, columns = cells // WIDTH, cells % WIDTH
    live = cells < count.to(tl.int64) * WIDTH
    await_inputs(PDL)
    x = tl.load(gate + rows * gate_stride + columns, mask=live, other=0.0).to(tl.float32)
    factor = tl.load(up + rows * up_stride + columns, mask=live, other=0.0).to(tl.float32)
    tl.store(out + cells, rounded(activate(x, ACTIVATION) * factor, out.dtype.element_ty), mask=live)


def gated_product(gpu: GpuInfo, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`, for inputs whose rows may be strided."""
    out = gate.new_empty(gate.shape)
    launch(
        gpu, _gated_product, (cdiv(out.numel(), _TILE_ELEMENTS),), gate, gate.stride(0), up,
        up.stride(0), out, *out.shape, activation, _TILE_ELEMENTS,
    )  # fmt: skip
    return out
