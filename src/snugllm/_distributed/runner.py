"""The engine's side of several ranks, and what the other hosts do in its place."""

import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugllm._distributed.group import Group, HostLeftError
from snugllm._distributed.hosts import gather_followers, join_leader
from snugllm._distributed.processes import start_ranks
from snugllm._distributed.rank_messages import Answer, Collect, Load, Publish, Published, Submit
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Ints, Step, StepResult, TokenMasks

logger = logging.getLogger(__name__)

_numbers = itertools.count()


def start_group(
    setup: RunnerSetup, on_failure: Callable[[Exception], None] | None = None, keys: Sequence[str] = ()
) -> Group:
    """On host 0."""
    followers = gather_followers(setup, keys)
    own_address = followers[0].connection.getsockname()[0] if followers else "127.0.0.1"
    return Group(start_ranks(setup, own_address), followers, on_failure=on_failure)


class ParallelRunner:
    """Has every rank make the calls that are made of it."""

    def __init__(self, setup: RunnerSetup, group: Group) -> None:
        self.group = group
        self._unsampled: int | None = None
        try:
            self.num_slabs: int = self._ask(Load(next(_numbers), setup))
        except BaseException:
            self.close()
            raise

    def submit(self, step: Step) -> Callable[[], StepResult]:
        number = next(_numbers)
        self._unsampled = number if step.awaits_masks else None
        self.group.send(Submit(number, step))

        def result() -> StepResult:
            if number == self._unsampled:  # an interrupted engine is dropping it; the ranks must live on
                raise RuntimeError("This step was never given its masks.")
            answer: StepResult = self._ask(Collect(number))
            return answer

        return result

    def drafts(self) -> Ints:
        answer: StepResult = self._ask(Collect(next(_numbers), only_drafts=True))
        return answer.token_ids

    def mask_memory(self, shape: tuple[int, int]) -> NDArray[np.uint8]:
        return np.empty(shape, np.uint8)

    def sample(self, masks: TokenMasks) -> None:
        self.group.send(masks)
        self._unsampled = None

    def close(self) -> None:
        self.group.close()

    def _ask(self, question: Load | Collect) -> Any:
        self.group.send(question)
        while True:  # past the answers to questions that were interrupted
            match self.group.receive():
                case Publish(key, value):
                    self.group.send(Published(key, value))
                case Answer(number, answer) if number == question.number:
                    return answer


def follow(setup: RunnerSetup, keys: Sequence[str], on_step: Callable[[], None]) -> None:
    """On any other host: pass host 0's steps on to the ranks here, until it stops."""
    leader = join_leader(setup, keys)
    ranks = start_ranks(setup, leader.connection.getsockname()[0])
    with closing(Group(ranks, leader=leader)) as group:
        logger.info("This host runs %d of the ranks. Host 0 takes the requests.", len(ranks))
        try:
            while True:
                match message := group.receive():
                    case Publish():
                        leader.send(message)
                    case Load(number):  # the weights are wherever this host keeps them
                        group.send(Load(number, setup))
                    case _:
                        group.send(message)
                if isinstance(message, Submit):
                    on_step()
        except HostLeftError as error:
            logger.info("%s", error)
