"""The `Ops` protocol on a GPU. Products of many rows by a dense matrix are left to cuBLAS."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from snugllm._config.model.spec import Activation
from snugllm._ops.batch import InputBatch
from snugllm._ops.gpu import heads, latest, norms, nvrtc
from snugllm._ops.gpu.activation import gated_product
from snugllm._ops.gpu.argmax import argmax
from snugllm._ops.gpu.attention import Attention
from snugllm._ops.gpu.embedding import embed
from snugllm._ops.gpu.expert_cache import ExpertCache
from snugllm._ops.gpu.experts import run_experts
from snugllm._ops.gpu.info import INTERPRETED, GpuInfo
from snugllm._ops.gpu.low_rank.dispatch import expand, shrink
from snugllm._ops.gpu.matvec import MAX_INPUTS, matvec
from snugllm._ops.gpu.packed import fused
from snugllm._ops.gpu.packed.linear import packed_linear, packed_mlp
from snugllm._ops.gpu.packed.problem import Problem
from snugllm._ops.gpu.packed.unpack import unpack_rows
from snugllm._ops.gpu.rounding import round_to_steps
from snugllm._ops.gpu.routing import route
from snugllm._ops.gpu.sampling.draw import sample, tally
from snugllm._ops.gpu.sampling.logprobs import logprobs
from snugllm._ops.gpu.shortlist import refined_argmax
from snugllm._ops.interface import Experts
from snugllm._ops.layer_cache import AttentionLayer
from snugllm._ops.packed import Matrix, PackedMatrix
from snugllm._ops.reference.numerics import scaled_beside
from snugllm._ops.reference.packed import take_rows

_MOST_FUSED_PLAIN_ROWS = 16


class TritonOps:
    """Takes 16-bit activations. `cuda` allows the CUDA C++ kernels: by default, if NVRTC works."""

    copies_weights = False

    def __init__(self, gpu: GpuInfo, cuda: bool | None = None) -> None:
        self._gpu = gpu
        self._cuda = not INTERPRETED and nvrtc.usable(gpu) if cuda is None else cuda
        self._attention: dict[object, Attention] = {}
        self.expert_cache: ExpertCache | None = None
        self.shrink = partial(shrink, gpu, self._cuda)
        self.expand = partial(expand, gpu, self._cuda)
        self.norm = partial(norms.norm, gpu)
        self.round_to_steps = partial(round_to_steps, gpu)
        self.add_norm = partial(norms.add_norm, gpu)
        self.argmax = partial(argmax, gpu)
        self.refined_argmax = partial(refined_argmax, gpu)
        self.sample = partial(sample, gpu)
        self.tally = partial(tally, gpu)
        self.logprobs = partial(logprobs, gpu)
        self.resolve = partial(latest.resolve, gpu)
        self.accept = partial(latest.accept, gpu)
        self.rope_table = partial(heads.rope_table, gpu)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, PackedMatrix):
            out = packed_linear(self._gpu, self._cuda, x, weight, None)
            return out if bias is None else out.add_(bias)
        if bias is None and _is_vector(x):
            return matvec(self._gpu, x, weight)
        if bias is None and (problem := self._few_rows(x, weight, None)):
            return fused.dense_product(self._gpu, x.contiguous(), weight, problem)
        return functional.linear(x, weight, bias)

    def gated_linear(
        self, x: Tensor, gate_up: Matrix, activation: Activation, bias: Tensor | None = None
    ) -> Tensor:
        if bias is None and isinstance(gate_up, PackedMatrix):
            return packed_linear(self._gpu, self._cuda, x, gate_up, activation)
        if bias is None and isinstance(gate_up, Tensor) and _is_vector(x):
            return matvec(self._gpu, x, gate_up, activation)
        if bias is None and (problem := self._few_rows(x, gate_up, activation)):
            return fused.dense_product(self._gpu, x.contiguous(), gate_up, problem)
        gate, up = self.linear(x, gate_up, bias).chunk(2, dim=1)
        return gated_product(self._gpu, gate, up, activation)

    def mlp(self, x: Tensor, gate_up: Matrix, activation: Activation, down: Matrix) -> Tensor:
        if isinstance(gate_up, PackedMatrix) and isinstance(down, PackedMatrix):
            return packed_mlp(self._gpu, self._cuda, x, gate_up, activation, down)
        return self.linear(self.gated_linear(x, gate_up, activation), down)

    def _few_rows(self, x: Tensor, weight: Matrix, activation: Activation | None) -> Problem | None:
        """Where our kernel beats cuBLAS on a plain matrix, by starting early and by fusing the activation."""
        if not self._cuda or len(x) > _MOST_FUSED_PLAIN_ROWS or self._gpu.capability < 80:
            return None
        problem = Problem.of(weight, x.dtype, activation)
        return problem if problem.runs_on(self._gpu) else None

    def gate(self, x: Tensor, weight: Matrix, activation: Activation, gated: Tensor) -> Tensor:
        if isinstance(weight, Tensor) and _is_vector(x):
            return matvec(self._gpu, x, weight, activation, factors=gated)
        return gated_product(self._gpu, self.linear(x, weight), gated, activation)

    def embed(
        self,
        table: Matrix,
        token_ids: Tensor,
        dtype: torch.dtype,
        scale: float = 1.0,
        beside: Tensor | None = None,
    ) -> Tensor:
        if isinstance(table, Tensor):
            return embed(self._gpu, table, token_ids, dtype, scale, beside)
        if table.column_order is None:
            return scaled_beside(unpack_rows(self._gpu, table, token_ids, dtype), scale, beside)
        return scaled_beside(take_rows(table, token_ids, dtype), scale, beside)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, activation: Activation) -> Tensor:
        routes = route(self._gpu, scores, experts)
        products = partial(run_experts, self._gpu, self._cuda, x, activation=activation)
        if self.expert_cache and experts.in_host is not None:
            return self.expert_cache.run(routes, experts, products)
        return products(routes, experts)

    def cache_experts(self, layers: Sequence[Experts], slots: int, prefetched: int) -> None:
        self.expert_cache = ExpertCache(self._gpu, layers, slots, prefetched)

    def end_pass(self) -> None:
        if self.expert_cache:
            self.expert_cache.end_pass()

    def store(self, layer: AttentionLayer, batch: InputBatch, rope: Tensor, k: Tensor, v: Tensor) -> None:
        heads.prepare_heads(self._gpu, layer, batch, rope, None, (k, v))

    def attend(
        self,
        layer: AttentionLayer,
        batch: InputBatch,
        rope: Tensor,
        q: Tensor,
        kv: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        return self.attention(layer, q.dtype)(layer, batch, rope, q, kv)

    def attention(self, layer: AttentionLayer, dtype: torch.dtype) -> Attention:
        spec, normed = layer.spec, layer.query_norm is not None
        queries = spec.q_heads, normed, spec.rope.pairs, spec.rope.pair_distance, spec.score_scale, dtype
        key = layer.cache.group, layer.cache.keys.stride(0), queries
        if (attention := self._attention.get(key)) is None:
            attention = self._attention[key] = Attention(self._gpu, layer, dtype, self._cuda)
        return attention


def _is_vector(x: Tensor) -> bool:
    return len(x) == 1 and x.shape[1] <= MAX_INPUTS
