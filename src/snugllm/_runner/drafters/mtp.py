"""Drafts with a model's own drafter, which goes on from its target's hidden state."""

from dataclasses import replace

import torch
from torch import Tensor

from snugllm._models.gemma4_drafter import Gemma4Drafter
from snugllm._ops.batch import InputBatch
from snugllm._ops.ranks import Ranks
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Arrival


class MtpDrafter:
    def __init__(self, model: Gemma4Drafter, ranks: Ranks, setup: RunnerSetup) -> None:
        self._model, self._ranks = model, ranks
        shape, dtype = (setup.max_num_seqs + 1, setup.spec.hidden_size), getattr(torch, setup.dtype)
        # The target's states that gave each slot's last token.
        self._hidden = torch.zeros(shape, dtype=dtype, device=setup.device)

    def admit(self, arrival: Arrival) -> None:
        """Even after a prefix hit, the prompt's last token is run, and leaves its state here."""

    def remember(self, slots: Tensor, token_ids: Tensor, counts: Tensor, hidden: Tensor) -> None:
        self._hidden.index_copy_(0, slots, hidden)

    def propose(self, batch: InputBatch, count: int) -> Tensor:
        cached = replace(batch, positions=(batch.positions - 1).clamp_(min=0))
        drafts = self._model.draft(cached, self._hidden.index_select(0, batch.slots), count)
        return self._ranks.first(drafts.int())  # unlike GPUs may round a tie apart
