"""Runs a batch of requests to its end, on an engine in this process."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from snugllm._engine.engine import Engine
from snugllm._frontend.output.sequence import SequenceOutput

logger = logging.getLogger(__name__)

ProgressBar = Callable[..., Any]  # made like tqdm


def run_batch(engine: Engine, choices: Sequence[SequenceOutput], use_tqdm: bool | ProgressBar) -> None:
    """However this ends, it leaves none of the requests in the engine."""
    unfinished = {choice.request.request_id: choice for choice in choices}
    with _Progress(len(choices), use_tqdm) as progress, _held_interrupts() as raise_if_interrupted:
        try:
            for choice in choices:
                engine.add(choice.request, choice.matcher)
            while unfinished:
                for output in engine.step():
                    if (owner := unfinished.get(output.request_id)) is None:
                        continue
                    if owner.absorb(output):
                        engine.abort(output.request_id)
                    if owner.finish_reason is not None:
                        progress.count(unfinished.pop(output.request_id))
                    if output.error is not None:
                        logger.error("Request %s failed: %s", output.request_id, output.error.message)
                raise_if_interrupted()
        finally:
            for request_id in unfinished:
                engine.abort(request_id)


@contextmanager
def _held_interrupts() -> Iterator[Callable[[], None]]:
    """Keep Ctrl-C from cutting a step in half. A second one is not held."""
    interrupted = False

    def hold(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def raise_if_interrupted() -> None:
        if interrupted:
            raise KeyboardInterrupt

    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if ours:
        signal.signal(signal.SIGINT, hold)
    try:
        yield raise_if_interrupted
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    raise_if_interrupted()


class _Progress:
    """A bar of finished sequences, with their tokens per second."""

    def __init__(self, total: int, use_tqdm: bool | ProgressBar) -> None:
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        self._bar = make_bar(total=total, desc="Generating", dynamic_ncols=True) if use_tqdm else None
        self._read = self._written = 0

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def count(self, finished: SequenceOutput) -> None:
        if self._bar is None:
            return
        self._read += len(finished.request.prompt_token_ids)
        self._written += len(finished.token_ids)
        if seconds := self._bar.format_dict["elapsed"]:
            speeds = f"{self._read / seconds:.0f} tokens/s in, {self._written / seconds:.0f} out"
            self._bar.set_postfix_str(speeds, refresh=False)
        self._bar.update()
