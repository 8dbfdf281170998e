"""`snugllm serve` on a host other than the first, which runs ranks and takes no requests."""

import logging
import signal

from snugllm._config.options import EngineOptions
from snugllm._distributed.group import RankError
from snugllm._distributed.runner import follow
from snugllm._engine.startup import plan_setup

logger = logging.getLogger(__name__)


def serve_as_follower(options: EngineOptions) -> int:
    """Run until a signal comes, host 0 stops or a rank fails. Returns the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        follow(plan_setup(options))
    except RankError as error:
        logger.error("All ranks have stopped. %s", error)
        return 1
    except KeyboardInterrupt:
        pass
    return 0
