"""The CPU's ops, with C kernels for decode attention and the commonest small steps.

In a decode step, a PyTorch op costs more to call than to run, and a norm or a rope takes five of them.
"""

import math
from collections.abc import Iterable
from ctypes import CDLL

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.batch import InputBatch
from snugllm._ops.cpu.build import LANES
from snugllm._ops.cpu.decode import NativeBundle
from snugllm._ops.cpu.products import CpuOps
from snugllm._ops.layer_cache import AttentionLayer, LayerCache
from snugllm._ops.packed import Matrix
from snugllm._ops.reference.attention import Bundle

_GELU = math.sqrt(8 / math.pi)
_SIGMOID_TERMS: dict[Activation, tuple[float, float]] = {
    "silu": (1, 0),
    "gelu_tanh": (_GELU, _GELU * 0.044715),
}


class NativeOps(CpuOps):
    """Decoding reads any cache in place. The other kernels take float32, and leave the rest to PyTorch."""

    def __init__(self, library: CDLL, spare_bytes: float = math.inf) -> None:
        super().__init__(spare_bytes)
        self._library = library

    def gated_linear(
        self, x: Tensor, gate_up: Matrix, activation: Activation, bias: Tensor | None = None
    ) -> Tensor:
        rows, width = x.shape[0], gate_up.shape[0] // 2
        if x.dtype is not torch.float32 or width % LANES:
            return super().gated_linear(x, gate_up, activation, bias)
        product, out = self.linear(x, gate_up, bias).contiguous(), x.new_empty(rows, width)
        terms, threads = _SIGMOID_TERMS[activation], torch.get_num_threads()
        self._library.gated_product(product.data_ptr(), rows, width, *terms, out.data_ptr(), threads)
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        width = x.shape[-1]
        if not (_is_plain(x) and _is_plain(weight)) or weight.shape != (width,) or width % LANES:
            return super().norm(x, weight, eps)
        out = torch.empty_like(x)
        self._library.norm_and_turn(
            x.data_ptr(), width, x.numel() // width, 1, width, weight.data_ptr(), eps,
            None, 0, 0, out.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        return out

    def _turned_heads(
        self, layer: AttentionLayer, batch: InputBatch, rope: Tensor, raw: Tensor, norm: Tensor | None
    ) -> Tensor:
        if raw.dtype is not torch.float32 or not _is_plain(rope) or not (norm is None or _is_plain(norm)):
            return super()._turned_heads(layer, batch, rope, raw, norm)
        spec, (rows, features) = layer.spec, raw.shape
        shape = rows, features // spec.head_dim, spec.head_dim
        out, threads = raw.new_empty(shape), torch.get_num_threads()
        self._library.norm_and_turn(
            raw.data_ptr(), raw.stride(0), *shape, None if norm is None else norm.data_ptr(), layer.eps,
            rope.data_ptr(), spec.rope.pairs, spec.rope.pair_distance, out.data_ptr(), threads,
        )  # fmt: skip
        return out

    def _bundles(self, cache: LayerCache, batch: InputBatch) -> Iterable[Bundle]:
        return [NativeBundle(self._library, batch)] if batch.decode_rows else []


def _is_plain(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.is_contiguous()
