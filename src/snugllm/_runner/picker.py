"""From final hidden states to tokens: the model's head, the sampler, and the hand-over to the next step.

Every row of a request is sampled as if it came alone, and the drafts that equal the samples are kept. A
draw depends only on the seed and the position, so this gives the very tokens that no drafts would.
"""

import numpy as np
import torch
from torch import Tensor

from snugllm._models.load import Model
from snugllm._ops.ranks import Ranks
from snugllm._ops.transfer import upload, upload_into
from snugllm._runner.drafters.protocol import Drafter
from snugllm._runner.drafters.synthetic import SyntheticAcceptance
from snugllm._runner.latest import LatestTokens
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.sampling.logprobs import LogprobsReport
from snugllm._runner.sampling.rows import SampleRows
from snugllm._runner.sampling.sampler import Sampler
from snugllm._step import NO_DRAFT, REJECTED, Ints, TokenMasks

_MOST_LOGITS = 35_000_000  # a graph keeps the memory of its logits, which the cache then lacks


class Picker:
    """`pick` serves any requests.

    Plain ones (see `Sampler.are_plain`) may instead take `load`, and then `run`, which is device work alone.
    As in `Forward`, that lets a CUDA graph replay it.
    """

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
        self._are_right = SyntheticAcceptance(rates, self._spare_slot + 1, self._device) if rates else _match
        # Several ranks would exchange logits and tokens inside the graph, which is untested.
        fitting = _MOST_LOGITS // setup.spec.vocab_size if ranks.count == 1 else 0
        self.most_rows = min(setup.max_num_seqs * (1 + setup.most_drafts), fitting)
        shape, dtype = (self.most_rows, setup.spec.hidden_size), getattr(torch, setup.dtype)
        self._hidden = torch.zeros(shape, dtype=dtype, device=self._device)
        self._slots = torch.zeros(self.most_rows, dtype=torch.int64, device=self._device)

    def pick(
        self, hidden: Tensor, slots: Ints, least_positions: Ints, masks: TokenMasks | None
    ) -> tuple[Tensor, LogprobsReport | None]:
        """Each slot's new tokens, and the logprobs asked for. `hidden` has as many rows for each."""
        width, own_slots = len(hidden) // len(slots), upload(slots.astype(np.int64), self._device)
        rows = SampleRows.of(slots, least_positions, *self._latest.read(own_slots, width))
        sampled, logprobs = self._sampler.sample(self._model.logits(hidden), rows, masks)
        token_ids = self._hand_over(sampled, own_slots, hidden)
        self._sampler.record(slots, token_ids)
        return token_ids, logprobs

    def load(self, hidden: Tensor, slots: Ints, padded_to: int) -> None:
        """Padding takes the spare slot. Its states are garbage, as are its tokens."""
        padded = np.full(padded_to, self._spare_slot)
        padded[: len(slots)] = slots
        upload_into(self._slots[:padded_to], padded)
        self._hidden[: len(hidden)] = hidden

    def load_padding(self, requests: int) -> None:
        self.load(self._hidden[:0], np.zeros(0, np.int32), padded_to=requests)

    def run(self, requests: int, width: int, greedy: bool) -> Tensor:
        """The new tokens of the loaded requests. `greedy` says that all of them are."""
        slots, hidden = self._slots[:requests], self._hidden[: requests * width]
        logits = self._model.logits(hidden)
        if greedy:
            return self._hand_over(self._sampler.sample_greedy(logits), slots, hidden)
        positions = self._latest.read(slots, width)[1].flatten() + 1
        sampled = self._sampler.sample_plain(logits, slots[:, None].expand(-1, width).flatten(), positions)
        return self._hand_over(sampled, slots, hidden)

    def _hand_over(self, sampled: Tensor, slots: Tensor, hidden: Tensor) -> Tensor:
        """Keep the samples up to the first that is not its draft, and advance the slots past them."""
        # Unlike GPUs might round a draw differently, so all ranks take the first one's.
        sampled = self._ranks.first(sampled).view(len(slots), -1)
        token_ids, last_ids, counts = sampled, sampled[:, 0], torch.ones_like(sampled[:, 0])
        if (width := sampled.shape[1]) > 1:
            fed = self._latest.read(slots, width)[0]
            kept = torch.ones_like(sampled)
            kept[:, 1:] = self._are_right(slots, sampled, fed[:, 1:]).cumprod(1)
            token_ids = torch.where(kept == 1, sampled, fed.clamp(NO_DRAFT, REJECTED))
            counts = kept.sum(1, dtype=torch.int32)
            last_rows = torch.arange(-1, len(hidden) - 1, width, device=self._device) + counts
            last_ids, hidden = sampled.flatten()[last_rows], hidden[last_rows]
        self._latest.advance(slots, last_ids, counts)
        if self._drafter:
            self._drafter.remember(slots, token_ids, counts, hidden)
        return token_ids


def _match(slots: Tensor, sampled: Tensor, drafts: Tensor) -> Tensor:
    return sampled[:, :-1] == drafts
