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
from snugllm._ops.sampling import SampleRows, SlotSettings

SHORTLIST = 2048  # the tokens whose logits `Ops.refined_argmax` works out in full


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


class Ops(Protocol):
    """Every norm is `x / rms(x) * weight`, computed in float32. Activations are [rows, features]."""

    copies_weights: bool  # `linear` keeps its own copy of a matrix, which must then never change

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""

    def gated_linear(
        self, x: Tensor, gate_up: Matrix, activation: Activation, bias: Tensor | None = None
    ) -> Tensor:
        """`activation(gate) * up`, where `gate_up` stacks the gate's rows above the up projection's."""

    def mlp(self, x: Tensor, gate_up: Matrix, activation: Activation, down: Matrix) -> Tensor:
        """`gated_linear`, and then `linear`."""

    def gate(self, x: Tensor, weight: Matrix, activation: Activation, gated: Tensor) -> Tensor:
        """`activation(x @ weight.T) * gated`. The rows of `gated` may be strided."""

    def embed(
        self,
        table: Matrix,
        token_ids: Tensor,
        dtype: torch.dtype,
        scale: float = 1.0,
        beside: Tensor | None = None,
    ) -> Tensor:
        """`table[token_ids] * scale`, with `beside`, of the same shape, to its right."""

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
        """The int32 id of each row's first best logit, or BAD_LOGITS. They come as [rows, blocks, BLOCK]."""

    def refined_argmax(self, rough: Tensor, x: Tensor, low_bits: Tensor, steps: Tensor) -> Tensor:
        """The int32 id of each row's best logit, where `rough` lacks the low four bits of the head's weights.

        Ids that are equal modulo SHORTLIST form a group, and only each group's best has the rest added.
        `low_bits` is uint8 [vocabulary, features / 2], with a row's second half in the upper nibbles. They
        count sixteenths of their row's float32 step. The id is a real one, even from NaN.
        """

    def sample(self, logits: Tensor, cap: float | None, rows: SampleRows) -> Tensor:
        """An int32 token, or BAD_LOGITS, for each row. Tokens that tie at the edge of top_k are all kept."""

    def tally(self, settings: SlotSettings, slots: Tensor, token_ids: Tensor) -> None:
        """Count the tokens [slots, 1 + drafts] as generated, except negative ones."""

    def logprobs(
        self, logits: Tensor, cap: float | None, token_ids: Tensor, tops: Tensor, most: int
    ) -> Tensor:
        """Score each row's int32 token and its `tops` (int64, up to `most`) best. In a tie, lower ids lead.

        A row becomes a column of int32 [3 + 2 * most, rows]: its token's rank, and then the id and the
        float32 logprob's bits of that token and of each alternative. A negative token or top leaves zeros.
        """

    def resolve(self, latest: Tensor, inputs: Tensor, width: int, out: Tensor) -> None:
        """Copy int32 [3, rows] of token ids, positions and slots, and fill in the rows that are LAST_SAMPLED.

        `latest` is int32 [2, slots, 1 + most drafts]: a slot's last token and drafts, then their positions.
        Rows come in runs of `width`, and `out` has a column for each row, or for each run's first. A failed
        row, or one with no draft, still runs, so it too gets a real id.
        """

    def accept(
        self, latest: Tensor, slots: Tensor, sampled: Tensor, verdicts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Keep int32 samples [slots, width] up to the first that is not its draft, and advance `latest`.

        Returns them as `StepResult.token_ids`, each slot's count, and the row that gave its last token.
        With `verdicts` [slots, width - 1], those say which drafts are right, and these replace the samples.
        """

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
