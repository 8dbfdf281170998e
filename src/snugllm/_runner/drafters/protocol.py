"""What the runner asks of a drafter."""

from typing import Protocol

from torch import Tensor

from snugllm._ops.batch import InputBatch
from snugllm._step import Arrival


class Drafter(Protocol):
    """A wrong guess costs only time. `remember` and `propose` are device work alone, as graphs need."""

    def admit(self, arrival: Arrival) -> None:
        """A request takes a slot. It is not asked for drafts until it has sampled there."""

    def remember(self, slots: Tensor, token_ids: Tensor, counts: Tensor, hidden: Tensor) -> None:
        """Each slot's new tokens, the first `counts` of its row, and the state that gave the last."""

    def propose(self, batch: InputBatch, count: int) -> Tensor:
        """int32 [rows, count]: guesses, or NO_DRAFT, after each row's token, which is not cached yet."""
