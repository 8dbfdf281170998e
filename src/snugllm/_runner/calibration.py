"""Fits each head's basis to the model, from one short pass at start-up. No request has any part in it.

Keys lie far off centre, and their mean uses up much of a row's few levels. Subtracting it would harm the
rows that lack it: the attention sink's, and those that rope has turned away from it. So a Householder
reflection turns the mean's *direction* onto (1, 1, ..., 1). There, each row's `low` holds its share for free.

A score's error is also the least when keys and queries are equally large in every dim. Channel scales make
them so.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from snugllm._config.cache_formats import CacheFormat
from snugllm._config.model.spec import LayerSpec, ModelSpec
from snugllm._models.load import Model
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.layer_cache import AttentionLayer, LayerCache
from snugllm._ops.ranks import Ranks
from snugllm._ops.reference.basis import rotate
from snugllm._ops.reference.cache_rows import stored_dims
from snugllm._ops.reference.numerics import rms_norm
from snugllm._ops.reference.rope import Turn, rope_table
from snugllm._runner.pool import Pool
from snugllm._runner.protocol import RunnerSetup

_TOKENS = 128
# Rope moves the keys' mean, so statistics are taken as if the rows came from contexts of all these lengths.
# Past its range a reflection only stops helping. Channel scales could do harm, so their range has no end.
_REFLECTION_CONTEXTS = 256, 4096
_SHORTEST_SCALING_CONTEXT = 512
_FLOOR = 0.1  # of the average dim's energy: a dim that is quiet in this pass may be loud in a real text


@dataclass
class _Moments:
    """Of one cache-writing layer, each [kv heads, stored dims]."""

    key_mean: Tensor
    key_variance: Tensor
    value_mean: Tensor
    query_energy: Tensor  # summed over all the layers that read these keys


def calibrate(model: Model, caches: tuple[LayerCache, ...], setup: RunnerSetup, ranks: Ranks) -> None:
    """Overwrite the bases of empty caches in place, since CUDA graphs know their addresses."""
    if not any(group.format.calibrated for group in setup.layout.groups):
        return
    for index, moments in _observe(model, setup).items():
        cache = caches[index]
        assert cache.key_basis is not None and cache.value_basis is not None
        heads = (setup.whole_spec or setup.spec).layers[index].kv_heads
        query_energy = _over_all_readers(moments.query_energy, heads, ranks)
        channel_scales = (_relative(moments.key_variance) / _relative(query_energy)) ** 0.25
        cache.key_basis[:, 0] = channel_scales
        cache.key_basis[:, 1] = _householder_vector(moments.key_mean / channel_scales, cache.group.format)
        cache.value_basis[:, 1] = _householder_vector(moments.value_mean, cache.group.format)


def _over_all_readers(energy: Tensor, heads: int, ranks: Ranks) -> Tensor:
    """Ranks that hold copies of one head have only some of its queries each. All get the same basis."""
    if heads >= ranks.count:
        return energy
    by_head, own = energy.new_zeros(heads, *energy.shape), ranks.index * heads // ranks.count
    by_head[own] = energy
    return ranks.sum(by_head)[own]


def _relative(energy: Tensor) -> Tensor:
    return (energy / energy.mean(-1, keepdim=True)).nan_to_num(1.0, 1.0, 1.0).clamp(min=0) + _FLOOR


def _householder_vector(mean: Tensor, fmt: CacheFormat) -> Tensor:
    """Swaps the mean's direction with that of (1, ..., 1) or its opposite: the further, to keep precision."""
    direction = normalize(rotate(mean, fmt), dim=-1).nan_to_num(0.0, 0.0, 0.0)
    ones = torch.where(direction.sum(-1, keepdim=True) < 0, -1.0, 1.0) * mean.shape[-1] ** -0.5
    vector: Tensor = normalize(direction + ones, dim=-1) * 2**0.5
    return vector


def _observe(model: Model, setup: RunnerSetup) -> dict[int, _Moments]:
    """Run the model in a pool of its own, with the kernels that will serve."""
    alone = replace(setup, max_num_seqs=1, max_model_len=max(setup.max_model_len, _TOKENS))
    pool = Pool(alone, setup.layout.slabs_per_request(_TOKENS, _TOKENS) + 1, {})
    pool.reserve_first_slot(_TOKENS, _TOKENS)
    columns = _token_ids(setup.spec), np.zeros(_TOKENS, np.int32), np.arange(_TOKENS, dtype=np.int32)
    ids, slots, positions = (torch.tensor(column, device=setup.device) for column in columns)
    observer = _Observer(setup.spec.max_positions)
    model.forward(
        InputBatch(ids, slots, positions, pool.caches, (Chunk(0, 0, 0, _TOKENS),), observer=observer)
    )
    return observer.moments


def _token_ids(spec: ModelSpec) -> np.ndarray:
    """Unrelated tokens serve as well as a text, and need no tokenizer. Low ids are the common words."""
    first = max(spec.vocab_size / 256, 1)  # below lie special tokens and single bytes
    log_uniform = first * (spec.vocab_size / first) ** _scattered(_TOKENS)
    ids: np.ndarray = log_uniform.astype(np.int32) % spec.vocab_size
    if spec.bos_token_id is not None:
        ids[0] = spec.bos_token_id
    return ids


def _scattered(count: int) -> np.ndarray:
    """Fractions that cover [0, 1) evenly and in no order: the multiples of the golden ratio."""
    return np.arange(count) * (math.sqrt(5) - 1) / 2 % 1


class _Observer:
    """Takes moments of each layer's projections, but for the first token's, which are unlike all others."""

    def __init__(self, max_positions: int) -> None:
        self.moments: dict[int, _Moments] = {}
        self._scaling_contexts = _SHORTEST_SCALING_CONTEXT, max_positions
        self._max_positions = max_positions
        self._turns: dict[object, Turn] = {}

    def __call__(
        self, index: int, layer: AttentionLayer, q: Tensor, kv: tuple[Tensor, Tensor] | None
    ) -> None:
        if not layer.cache.group.format.calibrated:
            return
        spec = layer.spec

        def heads(projection: Tensor, weight: Tensor | None, norm: bool = False) -> Tensor:
            x = projection[1:].float().view(_TOKENS - 1, -1, spec.head_dim)
            return rms_norm(x, weight, layer.eps) if norm or weight is not None else x

        def turned(x: Tensor, contexts: tuple[int, int]) -> Tensor:
            return stored_dims(layer, self._turn(spec, contexts, x.device)(x))

        energy = turned(heads(q, layer.query_norm), self._scaling_contexts).square().mean(0)
        energy = energy.view(spec.kv_heads, -1, energy.shape[-1]).sum(1)
        if kv is None:
            assert spec.kv_source is not None
            self.moments[spec.kv_source].query_energy += energy
            return
        keys = heads(kv[0], layer.key_norm)
        self.moments[index] = _Moments(
            key_mean=turned(keys, _REFLECTION_CONTEXTS).mean(0),
            key_variance=turned(keys, self._scaling_contexts).var(0),
            value_mean=heads(kv[1], None, layer.value_norm).mean(0),
            query_energy=energy,
        )

    def _turn(self, spec: LayerSpec, contexts: tuple[int, int], device: torch.device) -> Turn:
        """Rope at positions from contexts in this range. Each doubling of their length counts the same."""
        key = spec.rope, spec.head_dim, contexts
        if key not in self._turns:
            lengths = np.geomspace(*contexts, _TOKENS - 1).clip(max=self._max_positions)
            positions = torch.tensor(lengths * _scattered(_TOKENS - 1))
            table = rope_table(positions, torch.tensor(spec.rope.frequencies), spec.rope.amplitude)
            self._turns[key] = Turn(table.to(device), spec)
        return self._turns[key]
