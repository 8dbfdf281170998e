"""From final hidden states to tokens: the model's head, the sampler, and the hand-over to the next step."""

import numpy as np
import torch
from torch import Tensor

from snugllm._models.load import Model
from snugllm._ops.interface import SamplingTensors
from snugllm._ops.ranks import Ranks
from snugllm._ops.transfer import upload, upload_into
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.sampling.logprobs import LogprobsReport
from snugllm._runner.sampling.sampler import Sampler
from snugllm._step import Ints, TokenMasks

_MOST_LOGITS = 35_000_000  # a graph keeps the memory of its logits, which the cache then lacks
_COLUMNS = 1 + len(SamplingTensors._fields)  # a row's slot, then its knobs


class Picker:
    """`pick` serves any rows.

    Plain ones (see `Sampler.are_plain`) may instead take `load`, and then `run`, which is device work alone.
    As in `Forward`, that lets a CUDA graph replay it.
    """

    def __init__(
        self, model: Model, sampler: Sampler, ranks: Ranks, last_sampled: Tensor, setup: RunnerSetup
    ) -> None:
        self._model, self._sampler, self._ranks, self._last_sampled = model, sampler, ranks, last_sampled
        self._spare_slot, self._device = setup.max_num_seqs, last_sampled.device
        # Several ranks would exchange logits and tokens inside the graph, which is untested.
        fitting = _MOST_LOGITS // setup.spec.vocab_size if ranks.count == 1 else 0
        self.most_rows = min(setup.max_num_seqs, fitting)
        shape, dtype = (self.most_rows, setup.spec.hidden_size), getattr(torch, setup.dtype)
        self._hidden = torch.zeros(shape, dtype=dtype, device=self._device)
        self._inputs = torch.zeros(_COLUMNS * self.most_rows, dtype=torch.float64, device=self._device)

    def pick(
        self, hidden: Tensor, slots: Ints, positions: Ints, masks: TokenMasks | None
    ) -> tuple[Tensor, LogprobsReport | None]:
        """The tokens at `positions`, and the logprobs that were asked for."""
        token_ids, logprobs = self._sampler.sample(self._model.logits(hidden), slots, positions, masks)
        return self._hand_over(token_ids, upload(slots.astype(np.int64), self._device)), logprobs

    def load(self, hidden: Tensor, slots: Ints, positions: Ints, padded_to: int) -> None:
        """Padding rows take the spare slot. Their states and knobs are garbage, as are their tokens."""
        packed = np.full((_COLUMNS, padded_to), self._spare_slot, np.float64)
        packed[0, : len(slots)], packed[1:, : len(slots)] = slots, self._sampler.knobs(slots, positions)
        upload_into(self._inputs[: packed.size], packed.ravel())
        self._hidden[: len(slots)] = hidden

    def load_padding(self, rows: int) -> None:
        none = np.zeros(0, np.int32)
        self.load(self._hidden[:0], none, none, padded_to=rows)

    def run(self, rows: int, greedy: bool) -> Tensor:
        """The tokens of the loaded rows. `greedy` says that all of them are."""
        slots, *knobs = self._inputs[: _COLUMNS * rows].view(_COLUMNS, rows, 1)
        logits = self._model.logits(self._hidden[:rows])
        token_ids = self._sampler.sample_plain(logits, None if greedy else SamplingTensors(*knobs))
        return self._hand_over(token_ids, slots[:, 0].long())

    def _hand_over(self, token_ids: Tensor, slots: Tensor) -> Tensor:
        token_ids = self._ranks.first(token_ids)  # unlike cards might round a draw differently
        # A failed row may run once more before the host learns of it, so it too needs a real id.
        self._last_sampled[slots] = token_ids.clamp(min=0)
        return token_ids
