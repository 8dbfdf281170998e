"""One host's ranks, and its channels to other hosts. When any of them fails, all are stopped."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from snugllm._distributed.rank_messages import WIRE, Message
from snugllm._errors import ConfigError
from snugllm._process import ChildProcess
from snugllm._wire import Channel, Failed


class RankError(RuntimeError):
    """A rank or a host failed, and so the engine has stopped for good."""


class HostLeftError(RankError):
    """Another host closed its connection without a word."""


class Group:
    """Threads do the sending and receiving. So `send` never waits, and Ctrl-C cannot split a message.

    Messages go to the ranks and to the hosts that follow this one. `on_failure` is called from a thread.
    """

    def __init__(
        self,
        ranks: Sequence[ChildProcess],
        followers: Sequence[Channel] = (),
        leader: Channel | None = None,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        self.ranks = ranks
        self._hosts = [leader] if leader else followers
        self._on_failure = on_failure
        self._failure: Exception | None = None
        self._stopping = threading.Lock()
        self._inbox: SimpleQueue[Message | None] = SimpleQueue()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        threading.Thread(target=self._deliver, args=([*followers, *ranks],), daemon=True).start()
        for channel in (*ranks, *self._hosts):
            threading.Thread(target=self._watch, args=(channel,), daemon=True).start()

    def send(self, message: Message) -> None:
        self._raise_failure()
        self._outbox.put(WIRE.pack(message))

    def receive(self) -> Message:
        while True:
            self._raise_failure()
            if (message := self._inbox.get()) is not None:
                return message

    def close(self) -> None:
        self._stop(RankError("The ranks have been stopped."), farewell=None)

    def _raise_failure(self) -> None:
        if self._failure:
            with self._stopping:  # nothing is left running by the time that the caller hears of it
                raise type(self._failure)(*self._failure.args)

    def _deliver(self, channels: list[Channel]) -> None:
        while packed := self._outbox.get():
            for channel in channels:
                channel.send_packed(packed)

    def _watch(self, channel: Channel) -> None:
        failure: Exception
        try:
            while not isinstance(message := channel.receive(), Failed):
                self._inbox.put(message)
            failure = (ConfigError if message.is_config_error else RankError)(message.cause)
        except (EOFError, OSError, ValueError) as error:
            if self._failure:
                return
            if isinstance(channel, ChildProcess):
                failure = RankError(channel.cause_of_death())
            elif isinstance(error, EOFError):
                failure = HostLeftError(f"{channel.name} has stopped.")
            else:
                failure = RankError(f"{channel.name} cannot be reached: {error}")
        farewell = Failed(str(failure), isinstance(failure, ConfigError))
        if self._stop(failure, farewell) and self._on_failure:
            self._on_failure(failure)

    def _stop(self, failure: Exception, farewell: Failed | None) -> bool:
        """Whether this is the first call. Later failures only follow from the first."""
        with self._stopping:
            if self._failure:
                return False
            self._failure = failure
            for host in self._hosts:
                if farewell:
                    host.send(farewell)
                host.close()
            for rank in self.ranks:
                rank.process.kill()  # all at once, before any is waited for
            for rank in self.ranks:
                rank.close()
            self._outbox.put(None)
            self._inbox.put(None)
            return True
