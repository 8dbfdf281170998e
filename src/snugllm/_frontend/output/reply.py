"""The answer to one request, as events."""

from collections.abc import Sequence

from snugllm._frontend.output.events import Event, Usage
from snugllm._frontend.output.sequence import SequenceOutput


class Reply:
    """`n` sequences for each prompt."""

    def __init__(self, sequences: Sequence[SequenceOutput], n: int) -> None:
        self.sequences = sequences
        self.n = n

    def events(self, index: int) -> list[Event]:
        """What a sequence has said since the last call. `Finish` comes last."""
        return self.sequences[index].take_events()

    def usage(self) -> Usage:
        firsts = self.sequences[:: self.n]
        return Usage(
            sum(len(first.request.prompt_token_ids) for first in firsts),
            sum(first.cached_tokens for first in firsts),
            sum(len(sequence.token_ids) for sequence in self.sequences),
        )
