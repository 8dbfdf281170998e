"""Puts off a step's sampling until its masks come. The rest of the step is queued meanwhile."""

from collections.abc import Callable

from snugllm._step import Step, StepResult, TokenMasks

Wait = Callable[[], StepResult]
Sample = Callable[[TokenMasks | None], Wait]  # queues the end of a step


class Deferral:
    """A runner's `submit` ends in `sample_when_ready`, and its `sample` is `give`."""

    def __init__(self) -> None:
        self._held: tuple[Sample, list[Wait]] | None = None

    def sample_when_ready(self, step: Step, sample: Sample) -> Wait:
        if not step.awaits_masks:
            return sample(None)
        waits: list[Wait] = []
        self._held = sample, waits

        def wait() -> StepResult:
            if not waits:
                raise RuntimeError("This step was never given its masks.")
            return waits[0]()

        return wait

    def give(self, masks: TokenMasks) -> None:
        assert self._held is not None
        (sample, waits), self._held = self._held, None
        waits.append(sample(masks))
