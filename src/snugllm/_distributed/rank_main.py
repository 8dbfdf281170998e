"""A rank's process: makes of its own runner the calls that the engine makes of the ParallelRunner."""

import logging
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

from snugllm._distributed.board import Board
from snugllm._distributed.rank_messages import WIRE, Answer, Collect, Load, Message, Place, Published, Submit
from snugllm._errors import ConfigError
from snugllm._logging import set_up_logging
from snugllm._process import parent_channel
from snugllm._runner.protocol import Runner
from snugllm._step import StepResult, TokenMasks
from snugllm._wire import Channel, Failed

logger = logging.getLogger("snugllm._distributed.rank_main")  # __name__ is "__main__" here

_BLAME_DELAY_S = 2.0


def main(channel: Channel) -> None:
    place = channel.receive()
    assert isinstance(place, Place)
    set_up_logging()
    logging.getLogger("snugllm").setLevel(place.log_level)
    commands: SimpleQueue[Message] = SimpleQueue()
    board = Board(channel.send)
    threading.Thread(target=_listen, args=(channel, commands, board), daemon=True).start()
    try:
        _run(place, board, commands, channel if place.rank == 0 else None)
    except ConfigError as error:
        failed = Failed(str(error), is_config_error=True)
    except Exception as error:
        # Another rank's death also shows as an error here. If so, that is reported first, and this one ends.
        time.sleep(_BLAME_DELAY_S)
        logger.exception("Rank %d failed.", place.rank)
        failed = Failed(" ".join(f"Rank {place.rank} failed. {type(error).__name__}: {error}".split()))
    channel.send(failed)
    threading.Event().wait()  # leaving now would make the others fail too, and hide the cause


def _listen(channel: Channel, commands: SimpleQueue[Message], board: Board) -> None:
    try:
        while True:
            if isinstance(message := channel.receive(), Published):
                board.take(message)
            else:
                commands.put(message)
    except (EOFError, OSError):
        os._exit(0)  # however the engine ended, follow it at once, even from the middle of a collective
    except BaseException:
        logger.exception("A rank cannot read the engine's commands.")
        os._exit(1)


def _run(place: Place, board: Board, commands: SimpleQueue[Message], answers: Channel | None) -> NoReturn:
    # Only now that a thread watches the engine, since importing torch takes seconds.
    from snugllm._distributed.rendezvous import BoardStore, join_ranks
    from snugllm._ops.ranks import DistributedRanks
    from snugllm._runner.torch_runner import TorchRunner

    store = BoardStore(board)  # torch does not keep it alive
    join_ranks(place, store)
    runner: Runner | None = None
    waits: dict[int, Callable[[], StepResult]] = {}

    def answer(number: int, value: int | StepResult) -> None:
        if answers:
            answers.send(Answer(number, value))

    while True:
        match commands.get():
            case Load(number, setup):
                runner = TorchRunner(setup.of_rank(place.rank), DistributedRanks())
                answer(number, runner.num_slabs)
            case Submit(number, step) if runner:
                waits[number] = runner.submit(step)
            case TokenMasks() as masks if runner:
                runner.sample(masks)
            case Collect(number, only_drafts=True) if runner:
                answer(number, StepResult(runner.drafts()))
            case Collect(number):
                answer(number, waits[number]())
                waits = {later: wait for later, wait in waits.items() if later > number}
            case other:
                raise RuntimeError(f"A {type(other).__name__} came out of turn.")


if __name__ == "__main__":
    main(parent_channel(WIRE))
