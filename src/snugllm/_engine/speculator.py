"""Follows how speculation goes, for the policy that chooses the drafts and for the metrics."""

import logging
from time import perf_counter

import numpy as np

from snugllm._config.options import EngineOptions
from snugllm._engine.messages import DraftStats
from snugllm._engine.scheduler.draft_counts import AdaptiveDrafts, DraftPolicy, ScheduledDrafts
from snugllm._engine.scheduler.step_builder import Plan
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import NO_DRAFT, StepResult

logger = logging.getLogger(__name__)

_DRAFTS_TO_JUDGE_BY = 100
_LOW_ACCEPTANCE = 0.65  # of first drafts. The right drafter gets about 0.8 on prose


class Speculator:
    def __init__(self, options: EngineOptions, setup: RunnerSetup) -> None:
        assert options.speculative_config is not None and setup.speculation is not None
        schedule = setup.speculation.schedule
        self.policy: DraftPolicy = (
            ScheduledDrafts(schedule) if schedule else AdaptiveDrafts(setup.drafting_requests)
        )
        self._drafts = self._draft_tokens = 0
        self._accepted = np.zeros(setup.most_drafts, np.int64)  # by place
        self._last_result = 0.0
        drafter = options.speculative_config.drafter
        self._mismatched = drafter is not None and _is_qat(drafter) != _is_qat(options.model)

    def observe(self, plan: Plan, result: StepResult, submitted: float) -> None:
        """Call this as each result arrives, before the scheduler takes it in."""
        began, self._last_result = max(submitted, self._last_result), perf_counter()
        if not plan.decodes_only:
            return
        checked = result.token_ids[:, 1:]
        self.policy.observe(plan.step.drafts, (checked >= 0).sum(1), self._last_result - began)
        if plan.step.drafts:
            checked = checked[[not request.finished for request in plan.sampled]]
            self._drafts += int((checked[:, 0] != NO_DRAFT).sum())
            self._draft_tokens += int((checked != NO_DRAFT).sum())
            self._accepted[: plan.step.drafts] += (checked >= 0).sum(0)
            self._warn_of_mismatch()

    def stats(self) -> DraftStats:
        return DraftStats(self._drafts, self._draft_tokens, tuple(self._accepted.tolist()))

    def _warn_of_mismatch(self) -> None:
        if not self._mismatched or self._drafts < _DRAFTS_TO_JUDGE_BY:
            return
        if (share := self._accepted[0] / self._drafts) < _LOW_ACCEPTANCE:
            self._mismatched = False
            logger.warning(
                "Only %.0f%% of first drafts are accepted. By their names, only one of the model and its "
                "drafter is a QAT checkpoint. A QAT model needs the QAT drafter, and a plain one the plain.",
                100 * share,
            )


def _is_qat(name: str) -> bool:
    return "qat" in name.lower()
