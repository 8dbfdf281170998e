"""The `Ops` protocol in plain PyTorch. Each op computes in float32 or wider, and rounds its result once."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from snugllm._config.model.spec import Activation
from snugllm._ops.batch import InputBatch
from snugllm._ops.interface import Experts, LowRank, SideBranch
from snugllm._ops.layer_cache import AttentionLayer, LayerCache
from snugllm._ops.packed import Matrix, PackedMatrix
from snugllm._ops.reference.attention import Bundle, GroupPlan, gathered_bundles
from snugllm._ops.reference.cache_rows import write_rows
from snugllm._ops.reference.latest import accept, resolve
from snugllm._ops.reference.numerics import ACTIVATIONS, cast, rms_norm, scaled_beside, widen
from snugllm._ops.reference.packed import dequantize, expert_of, take_rows
from snugllm._ops.reference.rope import Turn, rope_table
from snugllm._ops.reference.sampling import argmax, logprobs, sample, tally
from snugllm._ops.reference.shortlist import refined_argmax
from snugllm._ops.sampling import SampleRows, SlotSettings


class ReferenceOps:
    """Runs on any device. A batch stands for one pass: the slab tables must not change under it."""

    copies_weights = False

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, PackedMatrix):
            weight = dequantize(weight, x.dtype)
        return functional.linear(x, weight, bias)

    def gated_linear(
        self, x: Tensor, gate_up: Matrix, activation: Activation, bias: Tensor | None = None
    ) -> Tensor:
        gate, up = widen(self.linear(x, gate_up, bias)).chunk(2, dim=-1)
        return cast(ACTIVATIONS[activation](gate).mul_(up), x.dtype)

    def mlp(self, x: Tensor, gate_up: Matrix, activation: Activation, down: Matrix) -> Tensor:
        return self.linear(self.gated_linear(x, gate_up, activation), down)

    def gate(self, x: Tensor, weight: Matrix, activation: Activation, gated: Tensor) -> Tensor:
        return cast(ACTIVATIONS[activation](widen(self.linear(x, weight))).mul_(gated), x.dtype)

    def embed(
        self,
        table: Matrix,
        token_ids: Tensor,
        dtype: torch.dtype,
        scale: float = 1.0,
        beside: Tensor | None = None,
    ) -> Tensor:
        return scaled_beside(take_rows(table, token_ids, dtype), scale, beside)

    def shrink(self, x: Tensor, low_rank: LowRank, adapters: Tensor) -> Tensor:
        return functional.linear(widen(x), widen(low_rank.a).flatten(0, 2))[None]

    def expand(
        self,
        base: Tensor,
        shrunk: Tensor,
        low_rank: LowRank,
        adapters: Tensor,
        activation: Activation | None = None,
        gated: Tensor | None = None,
    ) -> Tensor:
        others = adapters[:, None] != torch.arange(len(low_rank.b), device=adapters.device)
        by_place = widen(shrunk).sum(0).view(len(base), *low_rank.a.shape[:3])
        own = by_place.masked_fill_(others[:, None, :, None], 0).flatten(2).unbind(1)
        factors = widen(low_rank.b).flatten(0, 1).split_with_sizes(low_rank.widths, dim=1)
        total = torch.cat(list(map(torch.mm, own, factors)), dim=1).add_(base)
        if activation is not None:
            gate, up = total.chunk(2, dim=1) if gated is None else (total, gated)
            total = ACTIVATIONS[activation](gate).mul_(up)
        return cast(total, base.dtype)

    def round_to_steps(self, x: Tensor, steps: Tensor) -> Tensor:
        return cast((widen(x) / steps).round_().clamp_(-128, 127).mul_(steps), x.dtype).where(steps != 0, x)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return cast(rms_norm(x, weight, eps), x.dtype)

    def add_norm(
        self,
        stream: Tensor,
        branch: Tensor,
        eps: float,
        *,
        next_norm: Tensor | None,
        branch_norm: Tensor | None = None,
        side: SideBranch | None = None,
        scale: Tensor | None = None,
        shrunk: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        first_eps = eps * shrunk**2
        if side is not None:
            routed = rms_norm(widen(side.parts).sum(dim=1), side.norm, first_eps)
            branch = rms_norm(branch, side.dense_norm, first_eps) + routed
        if branch_norm is not None:
            branch = rms_norm(branch, branch_norm, first_eps if side is None else eps)
        total = widen(stream) + branch
        stream = cast(total if scale is None else total.mul_(scale), stream.dtype)
        if next_norm is None:
            return stream, stream
        if next_norm.dim() == 1:
            return stream, self.norm(stream, next_norm, eps)
        return stream, cast(rms_norm(stream, None, eps) * next_norm[:, None], stream.dtype)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, activation: Activation) -> Tensor:
        scores, chosen = widen(scores).topk(experts.per_token)
        shares = scores.softmax(dim=-1) * experts.scales[chosen]  # a full softmax, cut and renormalised
        output = shares.new_zeros(x.shape)
        for expert in chosen.flatten().bincount().nonzero().flatten().tolist():
            rows, places = torch.where(chosen == expert)
            hidden = self.gated_linear(x[rows], expert_of(experts.gate_up, expert), activation)
            result = self.linear(hidden, expert_of(experts.down, expert))
            output.index_add_(0, rows, result * shares[rows, places, None])
        return cast(output, x.dtype)[:, None]

    def cache_experts(self, layers: Sequence[Experts], slots: int, prefetched: int) -> None:
        """These ops read each expert where it lies."""

    def end_pass(self) -> None:
        """Nothing runs beside the pass."""

    def argmax(self, blocks: Tensor) -> Tensor:
        return argmax(blocks.flatten(1))

    def refined_argmax(self, rough: Tensor, x: Tensor, low_bits: Tensor, steps: Tensor) -> Tensor:
        return refined_argmax(rough, x, low_bits, steps)

    def sample(self, logits: Tensor, cap: float | None, rows: SampleRows) -> Tensor:
        return sample(logits, cap, rows)

    def tally(self, settings: SlotSettings, slots: Tensor, token_ids: Tensor) -> None:
        tally(settings, slots, token_ids)

    def logprobs(
        self, logits: Tensor, cap: float | None, token_ids: Tensor, tops: Tensor, most: int
    ) -> Tensor:
        return logprobs(logits, cap, token_ids, tops, most)

    def resolve(self, latest: Tensor, inputs: Tensor, width: int, out: Tensor) -> None:
        resolve(latest, inputs, width, out)

    def accept(
        self, latest: Tensor, slots: Tensor, sampled: Tensor, verdicts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return accept(latest, slots, sampled, verdicts)

    def rope_table(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        return rope_table(positions, frequencies, amplitude)

    def store(self, layer: AttentionLayer, batch: InputBatch, rope: Tensor, k: Tensor, v: Tensor) -> None:
        keys = self._turned_heads(layer, batch, rope, k, layer.key_norm)
        values = _heads(v, layer, None)
        if layer.value_norm:
            values = rms_norm(values, None, layer.eps)
        write_rows(layer, self._plan(layer.cache, batch).locations, keys, values)

    def attend(
        self,
        layer: AttentionLayer,
        batch: InputBatch,
        rope: Tensor,
        q: Tensor,
        kv: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        if kv is not None:
            self.store(layer, batch, rope, *kv)
        queries = self._turned_heads(layer, batch, rope, q, layer.query_norm)
        return cast(self._plan(layer.cache, batch).attend(layer, queries).flatten(1), q.dtype)

    def _turned_heads(
        self, layer: AttentionLayer, batch: InputBatch, rope: Tensor, raw: Tensor, norm: Tensor | None
    ) -> Tensor:
        spec = layer.spec
        key = id(rope), spec.head_dim, spec.rope.pair_distance  # a Turn keeps its table, and so the id
        return batch.once(key, lambda: Turn(rope, spec))(_heads(raw, layer, norm))

    def _plan(self, cache: LayerCache, batch: InputBatch) -> GroupPlan:
        key = self, cache.group, cache.table.data_ptr()
        return batch.once(key, lambda: GroupPlan(cache, batch, self._bundles(cache, batch)))

    def _bundles(self, cache: LayerCache, batch: InputBatch) -> Iterable[Bundle]:
        return gathered_bundles(cache, batch)


def _heads(projection: Tensor, layer: AttentionLayer, norm: Tensor | None) -> Tensor:
    """Split a raw projection into wide heads, and normalise them where there is a weight."""
    rows, features = projection.shape
    heads = widen(projection).view(rows, features // layer.spec.head_dim, layer.spec.head_dim)
    return heads if norm is None else rms_norm(heads, norm, layer.eps)
