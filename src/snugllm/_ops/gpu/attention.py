"""Attention for the layers of one geometry: picks their kernels, and plans each batch once for them all."""

from functools import partial

import torch
from torch import Tensor

from snugllm._kv_cache.layout import TOKEN_GRAIN
from snugllm._ops.batch import InputBatch
from snugllm._ops.gpu.cache_rows import operand_dtype
from snugllm._ops.gpu.decode.cuda_decode import CudaDecode
from snugllm._ops.gpu.decode.cuda_merge import CudaMerge
from snugllm._ops.gpu.decode.kv_splits import merge_splits, plan_splits
from snugllm._ops.gpu.decode.triton_decode import TritonDecode
from snugllm._ops.gpu.heads import prepare_heads
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.prefill.cuda_prefill import CudaPrefill
from snugllm._ops.gpu.prefill.cuda_unpack import CudaUnpack
from snugllm._ops.gpu.prefill.passes import TILE, carry_elements, plan_passes
from snugllm._ops.gpu.prefill.scratch import ChunkQueries, DevicePass, tile_elements, unpack
from snugllm._ops.gpu.prefill.triton_prefill import TritonPrefill
from snugllm._ops.layer_cache import AttentionLayer
from snugllm._ops.transfer import upload

_NO_LIMIT = 2**31 - 1


class Attention:
    """With `cuda`, the CUDA C++ kernels serve wherever they support the GPU and the geometry."""

    def __init__(self, gpu: GpuInfo, layer: AttentionLayer, dtype: torch.dtype, cuda: bool) -> None:
        spec, group = layer.spec, layer.cache.group
        self._gpu = gpu
        self._query_group = spec.q_heads // spec.kv_heads
        self.decode: CudaDecode | TritonDecode = (
            CudaDecode(gpu, layer.cache, self._query_group)
            if cuda and CudaDecode.supports(gpu, group)
            else TritonDecode(gpu, group, self._query_group)
        )
        self._merge = (
            CudaMerge(gpu, group, self._query_group, dtype)
            if isinstance(self.decode, CudaDecode)
            else partial(merge_splits, gpu)
        )
        self.prefill: CudaPrefill | TritonPrefill = (
            CudaPrefill(gpu, layer, dtype)
            if cuda and CudaPrefill.supports(gpu, spec)
            else TritonPrefill(gpu, spec)
        )
        bfloat_values = self.prefill.bfloat_values
        self._unpack = (
            CudaUnpack(gpu, group, bfloat_values)
            if cuda and CudaUnpack.supports(gpu, group)
            else partial(unpack, gpu, only_turned=self.prefill.compact, bfloat_values=bfloat_values)
        )

    def __call__(
        self,
        layer: AttentionLayer,
        batch: InputBatch,
        rope: Tensor,
        q: Tensor,
        kv: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        spec, group = layer.spec, layer.cache.group
        # The plan goes first: the decode kernel reads it while the heads are still being prepared.
        if batch.decode_rows:
            demand = self.decode.demand(batch.decode_rows // batch.query_len, batch.query_len)
            plan = batch.once(self.decode, lambda: plan_splits(self._gpu, batch, group.window, demand))
        raw = self.prefill.takes_raw_queries
        queries = prepare_heads(self._gpu, layer, batch, rope, q, kv, chunk_queries=not raw)
        out = q.new_empty((len(q), spec.q_heads * spec.head_dim))
        if batch.decode_rows:
            partials = self.decode(layer, queries.stored_basis, plan)
            self._merge(plan, partials, layer.cache, out)
        if batch.chunks:
            rows = slice(batch.decode_rows, None)
            heads = q[rows] if raw else queries.plain
            self._attend_chunks(ChunkQueries(heads, rope[rows], layer), batch, out[rows])
        return out

    def _attend_chunks(self, queries: ChunkQueries, batch: InputBatch, out: Tensor) -> None:
        layer = queries.layer
        if self.prefill.reads_in_place:
            for work in self._passes(layer, batch, capacity=_NO_LIMIT, grain=TOKEN_GRAIN):
                self.prefill(queries, layer.cache.keys, None, work, out)
            return
        group, elements = layer.cache.group, tile_elements(layer.spec.head_dim)
        capacity = max(self._gpu.scratch_bytes // (2 * elements), 1)
        # No size follows the contexts at hand, so that measuring memory with any full step covers all.
        longest = layer.cache.table.shape[1] * group.slab_tokens
        overflows = min(longest, (group.window or longest) + len(out)) > capacity * TILE
        carried = carry_elements(len(out) * self._query_group, layer.spec.head_dim)
        scratch = out.new_empty(capacity * elements, dtype=operand_dtype(group))
        carry = out.new_empty(carried, dtype=torch.float32) if overflows else None
        for work in self._passes(layer, batch, capacity, grain=1):
            self._unpack(layer, work, scratch)
            self.prefill(queries, scratch, carry, work, out)

    def _passes(
        self, layer: AttentionLayer, batch: InputBatch, capacity: int, grain: int
    ) -> list[DevicePass]:
        def plan() -> list[DevicePass]:
            group = layer.cache.group
            shape = group.window, group.kv_heads, self._query_group, self.prefill.item_queries
            return [
                DevicePass(work.heads, *(upload(table, batch.slots.device) for table in work[1:]))
                for work in plan_passes(batch.chunks, *shape, capacity, grain)
            ]

        return batch.once(self.prefill, plan)
