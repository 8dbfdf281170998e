"""The engine's side of several ranks, and what the other hosts do in its place."""

import itertools
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from snugllm._distributed.group import Group, HostLeftError
from snugllm._distributed.hosts import gather_followers, join_leader, listen
from snugllm._distributed.processes import start_ranks
from snugllm._distributed.rank_messages import Answer, Collect, Load, Submit
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Ints, Step, StepResult, TokenMasks

logger = logging.getLogger(__name__)

_numbers = itertools.count()


def start_group(
    setup: RunnerSetup, on_failure: Callable[[Exception], None] | None = None, keys: Sequence[str] = ()
) -> Group:
    """On host 0. The socket of torch's store is opened here, since torch would listen on every address."""
    keys = keys or [os.environ.get("VLLM_API_KEY", "")]  # which is how an LLM gets one
    with listen(setup.placement.address, 0) as store:
        address, port = store.getsockname()[:2]
        followers = gather_followers(setup, port, keys)
        ranks = start_ranks(setup, address, (address, port), store.fileno())
    return Group(ranks, followers, on_failure=on_failure)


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

    def sample(self, masks: TokenMasks) -> None:
        self.group.send(masks)
        self._unsampled = None

    def close(self) -> None:
        self.group.close()

    def _ask(self, question: Load | Collect) -> Any:
        self.group.send(question)
        while True:  # past the answers to questions that were interrupted
            answer = self.group.receive()
            if isinstance(answer, Answer) and answer.number == question.number:
                return answer.value


def follow(setup: RunnerSetup, keys: Sequence[str], on_step: Callable[[], None]) -> None:
    """On any other host: pass host 0's steps on to the ranks here, until it stops."""
    leader, welcome = join_leader(setup, keys)
    store = leader.connection.getpeername()[0], welcome.store_port
    ranks = start_ranks(setup, leader.connection.getsockname()[0], store)
    with closing(Group(ranks, leader=leader)) as group:
        logger.info("This host runs %d of the ranks. Host 0 takes the requests.", len(ranks))
        try:
            while True:
                if isinstance(message := group.receive(), Submit):
                    on_step()
                # The weights are wherever this host keeps them.
                group.send(Load(message.number, setup) if isinstance(message, Load) else message)
        except HostLeftError as error:
            logger.info("%s", error)
