"""Standard streams that are closed, or whose reader has left, are no cause for a traceback."""

import os
import signal
import sys
from collections.abc import Callable


def run_quietly(command: Callable[[], int]) -> int:
    _fill_closed_streams()
    try:
        return command()
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    finally:
        for stream in sys.stdout, sys.stderr:
            try:
                stream.flush()
            except BrokenPipeError:  # Python flushes again as it exits, and would complain
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _fill_closed_streams() -> None:
    """Or else the next socket would take the number, and get whatever a library prints."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: SIM115 (it takes the lowest free number, and stays open)
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
