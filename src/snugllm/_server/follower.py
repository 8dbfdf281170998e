"""`snugllm serve` on a host other than the first, which runs ranks and takes no requests."""

import logging
import signal
from math import inf
from time import monotonic

from snugllm._config.options import EngineOptions
from snugllm._distributed.group import RankError
from snugllm._distributed.runner import follow
from snugllm._engine.startup import plan_setup
from snugllm._server.options import ServerOptions

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 10  # without a step, after which host 0 is taken to have no open request


class _Drain:
    """Where all hosts get SIGTERM at once, host 0 needs this one until its open requests have ended."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._last_step, self._deadline = -inf, inf

    def note_step(self) -> None:
        self._last_step = monotonic()

    def stop_once_idle(self, *_: object) -> None:
        now = monotonic()
        self._deadline = min(self._deadline, now + self._patience)
        if now >= min(self._last_step + _IDLE_SECONDS, self._deadline):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, self.stop_once_idle)
        signal.alarm(1)


def serve_as_follower(options: EngineOptions, server: ServerOptions) -> int:
    """Run until a signal comes, host 0 stops or a rank fails. Returns the exit status."""
    drain = _Drain(server.shutdown_timeout)
    signal.signal(signal.SIGTERM, drain.stop_once_idle)
    try:
        follow(plan_setup(options), server.api_key, drain.note_step)
    except RankError as error:
        logger.error("All ranks have stopped. %s", error)
        return 1
    except KeyboardInterrupt:
        pass
    finally:
        signal.alarm(0)
    return 0
