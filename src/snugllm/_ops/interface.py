"""The operations that models are written in. They are cut where the GPU kernels fuse."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from snugllm._config.model.spec import Activation, LayerSpec
from snugllm._kv_cache.layout import CacheLayout, GroupLayout
from snugllm._ops.packed import Matrix
from snugllm._step import Ints

USUAL_TOP_K = 64  # covers the top_k that models recommend
MAX_TOP_K = 256  # logits: past this, the top-k kernels are hardly cheaper than a full sort

_CODE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's views into the pool. Codes of 8 bits and fewer appear as bytes.

    Rows are stored in a *basis* that suits their format. It is linear, so attention can work on the stored
    rows, once the queries are moved into it too:

        y = rotate(row / spread)             # if the format is `rotated`
        stored = y - (y . mirror) * mirror   # a reflection: the mirror's length is sqrt(2), or else 0

    A basis must not change while the cache holds rows.
    """

    group: GroupLayout
    table: Tensor  # int32 [slots, columns]: the slab that holds each run of `slab_tokens` positions
    keys: Tensor  # [slabs, kv heads, slab tokens, row]
    values: Tensor
    key_scales: Tensor | None  # int32 [slabs, kv heads, slab tokens]; CacheFormat says what the bits mean
    value_scales: Tensor | None
    key_basis: Tensor | None = None  # float32 [kv heads, 2, row's dims]: the spread, then the mirror
    value_basis: Tensor | None = None

    @staticmethod
    def of(pool: Tensor, layout: CacheLayout, layer: int, table: Tensor) -> "LayerCache":
        """Cut a cache-writing layer's views from the pool, which is uint8 [slabs, slab bytes]."""
        group_index, place = layout.locate(layer)
        group = layout.groups[group_index]
        fmt, tokens = group.format, group.slab_tokens

        def sides(plane: Tensor, key_bytes: int, dtype: torch.dtype) -> list[Tensor]:
            heads = torch.unflatten(plane, 1, (len(group.layers), group.kv_heads, -1))[:, place]
            parts = heads.tensor_split([tokens * key_bytes], dim=-1)
            return [torch.unflatten(part.view(dtype), -1, (tokens, -1)) for part in parts]

        codes_end = tokens * group.code_bytes_per_token
        keys, values = sides(
            pool[:, :codes_end], fmt.code_bytes(group.key_dim), _CODE_DTYPES.get(fmt.code, torch.uint8)
        )
        if not fmt.scaled:
            return LayerCache(group, table, keys, values, None, None)
        scales = sides(pool[:, codes_end : tokens * group.bytes_per_token], fmt.scale_bytes, torch.int32)
        cache = LayerCache(group, table, keys, values, scales[0][..., 0], scales[1][..., 0])
        return cache.with_spreads(1.0, 1.0) if fmt.calibrated else cache

    def with_spreads(self, key_spread: Tensor | float, value_spread: Tensor | float) -> "LayerCache":
        """The same rows in new bases, with no mirror. A spread broadcasts to [kv heads, row's dims]."""

        def basis(spread: Tensor | float, dims: int) -> Tensor:
            result = self.keys.new_zeros((self.group.kv_heads, 2, dims), dtype=torch.float32)
            result[:, 0] = spread
            return result

        return replace(
            self,
            key_basis=basis(key_spread, self.group.key_dim),
            value_basis=basis(value_spread, self.group.value_dim),
        )


class Chunk(NamedTuple):
    """Consecutive rows of a batch that are consecutive positions of one slot."""

    slot: int
    first_row: int
    start: int  # the first row's position
    length: int
    # Runs of positions [start, end) within the chunk, such as an image's. In a layer with a window, a row in
    # one also sees the rest of it.
    blocks: tuple[tuple[int, int], ...] = ()

    def lookahead(self) -> Ints:
        """How many later rows each row sees, in a layer with a window."""
        ahead = np.zeros(self.length, np.int32)
        for start, end in self.blocks:
            ahead[start - self.start : end - self.start] = np.arange(end - start)[::-1]
        return ahead


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one forward pass. Each row attends to its slot's cache, up to its own position.

    The first `decode_rows` are attended one by one; `chunks` cover the rest. Rows that only pad a CUDA
    graph sit at position 0 of a spare slot, whose table points at the null slab.
    """

    slots: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]
    decode_rows: int
    chunks: tuple[Chunk, ...]
    # The same values on the host, for the reference ops. Kernels read only the device's.
    host_slots: Ints
    host_positions: Ints


@dataclass(frozen=True)
class AttentionLayer:
    """What attention needs to know about a layer.

    Q, K and V are each normalised per head (where a weight is given, or `value_norm` is set), and then
    Q and K are turned by rope. In a KV-shared layer, `cache` and `key_norm` are those of its source.
    """

    spec: LayerSpec
    cache: LayerCache
    eps: float
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    value_norm: bool = False  # Gemma's norm with no weight


@dataclass(frozen=True)
class Experts:
    """A layer's routed experts."""

    router: Matrix  # [experts, hidden]
    scales: Tensor  # [experts]: multiplies an expert's share after the top shares are renormalised
    gate_up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
    per_token: int


class SideBranch(NamedTuple):
    """The experts' output, which joins the dense MLP's as `norm(dense) + norm(sum of the parts)`."""

    parts: Tensor  # [rows, parts, hidden]
    norm: Tensor
    dense_norm: Tensor


class TopK(NamedTuple):
    """Each row's best logits. Among equals the lower id leads, so a short list starts every longer one."""

    values: Tensor  # [rows, count], largest first
    ids: Tensor  # int64 [rows, count]
    peaks: Tensor  # [rows]: the row's maximum, which shows any NaN


class SamplingTensors(NamedTuple):
    """What each row is sampled with, as contiguous float64 columns [rows, 1]."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor  # in [0, 1)


class Ops(Protocol):
    """Every norm is `x / rms(x) * weight`, computed in float32. Activations are [rows, features]."""

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""

    def gated_linear(
        self, x: Tensor, gate_up: Matrix, activation: Activation, bias: Tensor | None = None
    ) -> Tensor:
        """`activation(gate) * up`, where `gate_up` stacks the gate's rows above the up projection's."""

    def gate(self, x: Tensor, weight: Matrix, activation: Activation, gated: Tensor) -> Tensor:
        """`activation(x @ weight.T) * gated`. The rows of `gated` may be strided."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise the last dim of a contiguous tensor."""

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
        """Add a branch to the residual stream, and normalise the result for whatever reads it next.

        Returns `stream = (stream + norm(branch joined with side)) * scale` and `norm(stream)`. A `next_norm`
        of shape [n, hidden] gives [n, rows, hidden]. With none, the stream itself comes second too.
        The branch and the side's parts come multiplied by `shrunk`, which the first norm on each undoes.
        """

    def experts(self, x: Tensor, router_input: Tensor, experts: Experts, activation: Activation) -> Tensor:
        """Route each row and run its experts. Returns [rows, parts, hidden]: parts that sum to the result."""

    def top_k(self, blocks: Tensor, count: int) -> TopK:
        """The best of contiguous logits [rows, blocks, a small power of two].

        `count` is at most MAX_TOP_K, and at most the number of blocks.
        """

    def draw(self, values: Tensor, ids: Tensor, knobs: SamplingTensors) -> Tensor:
        """One of each row's ids, after min_p, top_k and top_p. Their float32 logits come largest first."""

    def rope_table(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        """Cos and sin of each row's angles, as float32 [rows, 2, pairs]."""

    def store(self, layer: AttentionLayer, batch: Batch, rope: Tensor, k: Tensor, v: Tensor) -> None:
        """Normalise, turn, quantize and write the batch's keys and values, given as raw projections.

        They are [rows, heads * head dim], with rows that may be strided. In a `k_eq_v` layer, v is k.
        """

    def attend(
        self, layer: AttentionLayer, batch: Batch, rope: Tensor, q: Tensor, kv: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """Store `kv` if given, then attend from the raw projection q to what the cache holds."""
