"""The operations that models are written in. They are cut where the GPU kernels fuse."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.batch import InputBatch
from snugllm._ops.layer_cache import AttentionLayer
from snugllm._ops.packed import Matrix

USUAL_TOP_K = 64  # covers the top_k that models recommend


@dataclass(frozen=True)
class Experts:
    """A layer's routed experts."""

    scales: Tensor  # [experts]: multiplies an expert's share after the top shares are renormalised
    gate_up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
    per_token: int
    in_host: Tensor | None = None  # if they are offloaded: the `ExpertBuffer`'s data that both stacks view


class LowRank(NamedTuple):
    """The adapters of modules that read the same x. A row in place p gains `x @ a[module, p].T @ b[p]`."""

    a: Tensor  # [modules, places, rank, inputs]
    b: Tensor  # [places, rank, outputs], with the modules' outputs side by side
    widths: tuple[int, ...]  # each module's outputs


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


class FullRows(NamedTuple):
    """Rows that are sampled from all of their logits, once a request's own changes are made to those."""

    # int64 [n, 6]: the row of logits, its slot and seed, its row of `masks` or -1, its `eos_redirects` range
    indices: Tensor
    # float32 [n, 7]: temperature, top_k, top_p, min_p; the repetition, presence and frequency penalties
    settings: Tensor
    positions: Tensor  # by row of logits
    earlier_drafts: Tensor  # by row of logits: tokens that count as generated. Negative ones do not
    # int16 [slots, vocabulary], read without a sign: 1 if in the prompt, plus 2 each time it was generated
    tallies: Tensor
    biases: Tensor | None  # float32 [n, vocabulary]
    masks: Tensor  # as in `TokenMasks`
    eos_redirects: Tensor


class Ops(Protocol):
    """Every norm is `x / rms(x) * weight`, computed in float32. Activations are [rows, features]."""

    copies_weights: bool  # `linear` keeps its own copy of a matrix, which must then never change

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""

    def gated_linear(
        self, x: Tensor, gate_up: Matrix, activation: Activation, bias: Tensor | None = None
    ) -> Tensor:
        """`activation(gate) * up`, where `gate_up` stacks the gate's rows above the up projection's."""

    def gate(self, x: Tensor, weight: Matrix, activation: Activation, gated: Tensor) -> Tensor:
        """`activation(x @ weight.T) * gated`. The rows of `gated` may be strided."""

    def rows(self, weight: Matrix, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """`weight[indices]`. No other rows are dequantized."""

    def shrink(self, x: Tensor, low_rank: LowRank, adapters: Tensor) -> Tensor:
        """[terms, rows, modules * places * rank], which sum to `x @ a.T` in each row's own place."""

    def expand(
        self,
        base: Tensor,
        shrunk: Tensor,
        low_rank: LowRank,
        adapters: Tensor,
        activation: Activation | None = None,
        gated: Tensor | None = None,
    ) -> Tensor:
        """Add `shrunk @ b` to the base model's product. The rows of all inputs may be strided.

        With an activation, the sum then goes on as in `gate` or, with nothing `gated`, as in `gated_linear`.
        """

    def round_to_steps(self, x: Tensor, steps: Tensor) -> Tensor:
        """The nearest of -128 to 127 steps. Each feature has a float32 step, or all share one. 0 is none."""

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

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, activation: Activation) -> Tensor:
        """Run each row's experts of the best scores. Returns [rows, parts, hidden], to be summed."""

    def cache_experts(self, layers: Sequence[Experts], slots: int, prefetched: int) -> None:
        """Keep `slots` of each offloaded layer's experts at hand. The first `prefetched` run every row."""

    def end_pass(self) -> None:
        """Called after every forward pass, however it ended."""

    def argmax(self, blocks: Tensor) -> Tensor:
        """The int32 id of each row's first best logit, or BAD_LOGITS. `blocks` is as for `top_k`."""

    def top_k(self, blocks: Tensor, count: int) -> TopK:
        """The best of contiguous logits [rows, blocks, a small power of two].

        `count` is at most USUAL_TOP_K, and at most the number of blocks.
        """

    def uniforms(self, seeds: Tensor, positions: Tensor) -> Tensor:
        """A float64 in [0, 1) for each int64 seed and position, which depends on nothing else."""

    def draw(self, values: Tensor, ids: Tensor, sampling: SamplingTensors) -> Tensor:
        """One of up to USUAL_TOP_K ids, after min_p, top_k and top_p. Their logits come largest first."""

    def sample(self, logits: Tensor, cap: float | None, rows: FullRows) -> Tensor:
        """An int32 token, or BAD_LOGITS, for each of `rows`. Nothing is sorted."""

    def rank(self, logits: Tensor, cap: float | None, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, its token's rank from 1, and the float32 logsumexp of its capped logits."""

    def rope_table(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        """Cos and sin of each row's angles, as float32 [rows, 2, pairs]."""

    def store(self, layer: AttentionLayer, batch: InputBatch, rope: Tensor, k: Tensor, v: Tensor) -> None:
        """Normalise, turn, quantize and write the batch's keys and values, given as raw projections.

        They are [rows, heads * head dim], with rows that may be strided. In a `k_eq_v` layer, v is k.
        """

    def attend(
        self,
        layer: AttentionLayer,
        batch: InputBatch,
        rope: Tensor,
        q: Tensor,
        kv: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """Store `kv` if given, then attend from the raw projection q to what the cache holds."""
