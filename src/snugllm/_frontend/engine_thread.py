"""Runs an engine on a thread of its own, for readers on event loops."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from snugllm._engine.engine import Engine
from snugllm._engine.messages import EngineOutput
from snugllm._errors import EngineError, ReplyError, UnavailableError
from snugllm._frontend.output.sequence import SequenceOutput

logger = logging.getLogger(__name__)


class Stream:
    """The sequences of one request. Only its event loop changes them, so a reader needs no lock."""

    def __init__(self) -> None:
        self.choices: Sequence[SequenceOutput] = ()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._is_aborted = False
        self._error: ReplyError | None = None

    async def changed(self) -> bool:
        """Waits for news, and says whether the request has ended."""
        if not self._is_aborted:
            await self._changed.wait()
            self._changed.clear()
        if self._error is not None:
            raise type(self._error)(str(self._error))
        for choice in self.choices if self._is_aborted else ():
            if choice.finish_reason is None:
                choice.absorb(EngineOutput(choice.request.request_id, [], finish_reason="abort"))
        return all(choice.finish_reason for choice in self.choices)

    def post(self, action: Callable[[], None]) -> bool:
        """From any thread: run this on the stream's loop, and wake the reader. False if that is closed."""
        try:
            self._loop.call_soon_threadsafe(self._run, action)
        except RuntimeError:
            return False
        return True

    def end(self, error: ReplyError | None) -> None:
        self._is_aborted, self._error = True, self._error or error

    def _run(self, action: Callable[[], None]) -> None:
        action()
        self._changed.set()


class EngineThread:
    """Its public methods return at once, and any thread may call them."""

    def __init__(self, engine: Engine) -> None:
        self.error: ReplyError | None = None  # why it takes no more requests
        self._engine = engine
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._open: dict[str, tuple[Stream, SequenceOutput]] = {}
        self._thread = threading.Thread(target=self._run, name="snugllm-engine", daemon=True)
        self._thread.start()

    def add(self, stream: Stream, choices: Sequence[SequenceOutput]) -> None:
        stream.choices = choices
        self._open |= {choice.request.request_id: (stream, choice) for choice in choices}
        self.check_alive()  # after the line above, so that a failure either shows here or finds the stream
        self.call(partial(self._add, stream))

    def abort(self, stream: Stream) -> None:
        stream.post(partial(stream.end, None))
        for choice in stream.choices:
            self._drop(choice)

    def call(self, action: Callable[[], None]) -> None:
        """Between two steps, and in the order of the calls."""
        self._commands.put(action)

    def check_alive(self) -> None:
        if self.error is not None:
            raise type(self.error)(str(self.error))

    def stop(self) -> None:
        self.error = self.error or UnavailableError("The engine has been shut down. Make a new one.")
        self.call(lambda: None)
        with suppress(RuntimeError):  # the garbage collector may call this on the engine's own thread
            self._thread.join()

    def _run(self) -> None:
        try:
            while self.error is None:
                if self._engine.has_work and self._commands.empty():
                    self._deliver(self._engine.step())
                else:
                    self._commands.get()()
        except Exception as error:
            logger.exception("The engine failed.")
            self.error = EngineError(f"The engine has stopped. {type(error).__name__}: {error}")
        for stream, _ in list(self._open.values()):
            stream.post(partial(stream.end, self.error))
        self._engine.close()

    def _add(self, stream: Stream) -> None:
        try:
            for choice in stream.choices:
                self._engine.add(choice.request, choice.matcher)
        except ReplyError as error:
            stream.post(partial(stream.end, error))

    def _drop(self, choice: SequenceOutput) -> None:
        if self._open.pop(choice.request.request_id, None):
            self.call(partial(self._engine.abort, choice.request.request_id))

    def _deliver(self, outputs: Sequence[EngineOutput]) -> None:
        for output in outputs:
            if entry := self._open.get(output.request_id):  # or else it crossed an abort
                stream, choice = entry
                if not stream.post(partial(self._absorb, choice, output)):
                    self._drop(choice)

    def _absorb(self, choice: SequenceOutput, output: EngineOutput) -> None:
        if choice.finish_reason is None:
            choice.absorb(output)
        if choice.finish_reason is not None:
            self._drop(choice)
