"""What the scheduler asks of a policy for how many drafts a step checks."""

from typing import Protocol

from snugllm._step import Step, StepResult


class DraftPolicy(Protocol):
    def choose(self, requests: int, most: int) -> int:
        """How many drafts each of this many decoding requests gets in the next step: `most` or fewer."""

    def observe(self, step: Step, result: StepResult, seconds: float) -> None:
        """A step in which every request decoded has come back, and took this long."""
