"""The periodic line that says how busy the engine is."""

import logging
from time import monotonic

from snugllm._engine.messages import EngineStats

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 5.0


class StatsLog:
    """Counts only the time when there is work, so an idle engine is silent and its rates stay true."""

    def __init__(self, stats: EngineStats) -> None:
        self._before = stats
        self._busy_seconds = 0.0
        self._busy_since: float | None = None

    def step_begins(self) -> None:
        if self._busy_since is None:
            self._busy_since = monotonic()

    def step_ends(self, busy: bool) -> bool:
        """Whether a line is due. `busy` says that more work follows."""
        now = monotonic()
        self._busy_seconds += now - (self._busy_since or now)
        self._busy_since = now if busy else None
        return self._busy_seconds > INTERVAL_SECONDS

    def log(self, stats: EngineStats) -> None:
        before = self._before
        logger.info(
            "Prompts %.0f tokens/s, generation %.0f tokens/s, %d running, %d waiting, %d preempted, "
            "KV cache %.1f%% held, prefix hits %.1f%%",
            (stats.prompt_tokens - before.prompt_tokens) / self._busy_seconds,
            (stats.generated_tokens - before.generated_tokens) / self._busy_seconds,
            stats.running,
            stats.waiting,
            stats.preemptions - before.preemptions,
            100 * stats.slabs_held / stats.slabs_total,
            100 * stats.prefix_hit_tokens / max(stats.prefix_queried_tokens, 1),
        )
        now, then = stats.speculation, before.speculation
        if now and then and (drafts := now.drafts - then.drafts):
            accepted, drafted = (
                now.accepted_tokens - then.accepted_tokens,
                now.draft_tokens - then.draft_tokens,
            )
            logger.info(
                "Mean acceptance length: %.2f, %d of %d draft tokens accepted",
                *(1 + accepted / drafts, accepted, drafted),
            )
        self._before, self._busy_seconds = stats, 0.0
