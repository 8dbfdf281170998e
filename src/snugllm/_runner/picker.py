"""From final hidden states to tokens: the model's head, the sampler, and the hand-over to the next step.

Every row of a request is sampled as if it came alone, and the drafts that equal the samples are kept. A
draw depends only on the seed and the position, so this gives the very tokens that no drafts would.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snugllm._models.load import Model
from snugllm._ops.ranks import Ranks
from snugllm._ops.transfer import Mirror
from snugllm._runner.drafters.protocol import Drafter
from snugllm._runner.drafters.synthetic import SyntheticAcceptance
from snugllm._runner.latest import LatestTokens
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.sampling.sampler import Sampler
from snugllm._step import Ints

GRAPHED_LOGPROBS = 64  # the most alternatives that a graph has room for


class Pick(NamedTuple):
    """The stages of one pick, to be run in order. Each is device work alone, for a graph to replay."""

    head: Callable[[], None]  # it need not wait for masks
    draw: Callable[[], Tensor]  # each slot's new tokens
    score: Callable[[], Iterable[Tensor]]  # their logprobs, if any are wanted


class Picker:
    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        drafter: Drafter | None,
        latest: LatestTokens,
        ranks: Ranks,
        setup: RunnerSetup,
    ) -> None:
        self._model, self._sampler, self._drafter = model, sampler, drafter
        self._latest, self._ranks = latest, ranks
        self._spare_slot, self._device = setup.max_num_seqs, torch.device(setup.device)
        rates = setup.speculation.synthetic_rates if setup.speculation else ()
        self._synthetic = SyntheticAcceptance(rates, self._spare_slot + 1, self._device) if rates else None
        shape, dtype = (setup.graphed_rows, setup.spec.hidden_size), getattr(torch, setup.dtype)
        self._hidden = torch.zeros(shape, dtype=dtype, device=self._device)
        self._slots = Mirror(setup.graphed_rows, torch.int64, self._device)

    def stages(self, hidden: Tensor, slots: Tensor, most_logprobs: int) -> Pick:
        """`hidden` has as many rows for each slot. The logits are kept for as long as the stages are."""
        logits = token_ids = hidden

        def head() -> None:
            nonlocal logits
            logits = self._model.logits(hidden)

        def draw() -> Tensor:
            nonlocal token_ids
            sampled = self._sampler.sample(logits, slots, self._latest.token_ids, self._latest.positions)
            token_ids = self._hand_over(sampled, slots, hidden)
            self._sampler.record(slots, token_ids)
            return token_ids

        return Pick(head, draw, lambda: self._sampler.score(logits, slots, token_ids, most_logprobs))

    def load(self, hidden: Tensor, slots: Ints, padded_to: int) -> None:
        """For the stages of `padding`. Padding takes the spare slot, and gives garbage."""
        padded = np.full(padded_to, self._spare_slot)
        padded[: len(slots)] = slots
        self._slots.write(padded)
        self._hidden[: len(hidden)] = hidden

    def padding(self, requests: int, width: int) -> Pick:
        """Stages that read from fixed addresses, where they find padding until `load` is called."""
        self.load(self._hidden[:0], np.zeros(0, np.int32), padded_to=requests)
        return self.stages(self._hidden[: requests * width], self._slots.tensor[:requests], GRAPHED_LOGPROBS)

    def _hand_over(self, sampled: Tensor, slots: Tensor, hidden: Tensor) -> Tensor:
        """Keep the samples up to the first that is not its draft, and advance the slots past them."""
        # Unlike GPUs might round a draw differently, so all ranks take the first one's.
        sampled = self._ranks.first(sampled).view(len(slots), -1)
        drafts = sampled.shape[1] - 1
        verdicts = self._synthetic(slots, drafts) if self._synthetic and drafts else None
        token_ids, counts, last_rows = self._latest.accept(slots, sampled, verdicts)
        if self._drafter:
            states = hidden.index_select(0, last_rows) if drafts else hidden
            self._drafter.remember(slots, token_ids, counts, states)
        return token_ids
