"""A rank's process: makes of its own runner the calls that the engine makes of the ParallelRunner."""

import logging
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue
from typing import NoReturn

from snugllm._distributed.rank_messages import WIRE, Answer, Collect, Load, Message, Place, Submit
from snugllm._errors import ConfigError
from snugllm._logging import set_up_logging
from snugllm._process import parent_channel
from snugllm._runner.protocol import Runner, RunnerSetup
from snugllm._step import StepResult, TokenMasks
from snugllm._wire import Channel, Failed

logger = logging.getLogger("snugllm._distributed.rank_main")  # __name__ is "__main__" here

_PATIENCE = timedelta(minutes=30)  # for a rank that is alive but late, as one with a slow disk is at load
_BLAME_DELAY_S = 2.0


def main(channel: Channel) -> None:
    place = channel.receive()
    assert isinstance(place, Place)
    set_up_logging()
    logging.getLogger("snugllm").setLevel(place.log_level)
    commands: SimpleQueue[Message] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, commands), daemon=True).start()
    try:
        _obey(commands, channel if place.rank == 0 else None, join_ranks(place))
    except ConfigError as error:
        failed = Failed(str(error), is_config_error=True)
    except Exception as error:
        # Another rank's death also shows as an error here. If so, that is reported first, and this one ends.
        time.sleep(_BLAME_DELAY_S)
        logger.exception("Rank %d failed.", place.rank)
        failed = Failed(" ".join(f"Rank {place.rank} failed. {type(error).__name__}: {error}".split()))
    channel.send(failed)
    threading.Event().wait()  # leaving now would make the others fail too, and hide the cause


def join_ranks(place: Place) -> Callable[[RunnerSetup], Runner]:
    """Meet the others. Returns what makes this rank's runner."""
    import torch
    from torch import distributed

    from snugllm._ops.ranks import DistributedRanks
    from snugllm._runner.torch_runner import TorchRunner

    if place.gpu is not None:
        torch.cuda.set_device(place.gpu)
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        place.store_host,
        place.store_port,
        place.ranks,
        is_master=place.rank == 0,
        timeout=_PATIENCE,
        master_listen_fd=place.store_socket,
    )
    distributed.init_process_group(
        place.backend,
        store=store,
        rank=place.rank,
        world_size=place.ranks,
        timeout=_PATIENCE,
        device_id=torch.device(f"cuda:{place.gpu}") if place.backend == "nccl" else None,
    )
    return lambda setup: TorchRunner(setup.of_rank(place.rank), DistributedRanks())


def _listen(channel: Channel, commands: SimpleQueue[Message]) -> None:
    try:
        while True:
            commands.put(channel.receive())
    except (EOFError, OSError):
        os._exit(0)  # however the engine ended, follow it at once, even from the middle of a collective
    except BaseException:
        logger.exception("A rank cannot read the engine's commands.")
        os._exit(1)


def _obey(
    commands: SimpleQueue[Message], answers: Channel | None, make_runner: Callable[[RunnerSetup], Runner]
) -> NoReturn:
    runner: Runner | None = None
    waits: dict[int, Callable[[], StepResult]] = {}

    def answer(number: int, value: int | StepResult) -> None:
        if answers:
            answers.send(Answer(number, value))

    while True:
        match commands.get():
            case Load(number, setup):
                runner = make_runner(setup)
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
