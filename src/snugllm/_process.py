"""Child processes, each joined to its parent by a socket pair that only they hold."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from snugllm._wire import Channel, Wire


class ChildProcess(Channel):
    """Runs a module, which ends by itself as soon as this side of the socket closes."""

    def __init__(self, module: str, wire: Wire, name: str, env: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours, wire, name)
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps files in the working directory from shadowing modules.
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=env,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to act on
            )

    def close(self) -> None:
        self.process.kill()  # it holds nothing that needs saving, and may be stuck in a collective
        self.process.wait()
        super().close()

    def cause_of_death(self) -> str:
        """For a process that closed its socket without a word."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=1)
        status = self.process.returncode
        if status == -signal.SIGKILL:
            return f"{self.name} was killed. The usual cause is that its host ran out of memory."
        if status is not None and status < 0:
            return f"{self.name} ended on a signal: {signal.strsignal(-status)}."
        return f"{self.name} ended" + ("." if status is None else f" with status {status}.")


def parent_channel(wire: Wire) -> Channel:
    """In the child. systemd signals every process, but the parent needs this one until its requests end."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    return Channel(socket.socket(fileno=int(sys.argv[1])), wire)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
