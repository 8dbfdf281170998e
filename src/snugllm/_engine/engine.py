"""The loop that joins a scheduler to a runner."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter

from snugllm._config.options import EngineOptions
from snugllm._distributed.runner import ParallelRunner, start_group
from snugllm._engine.cache_size import fit_length
from snugllm._engine.grammar.lookahead import masks_through_drafts
from snugllm._engine.grammar.matcher import GrammarMatcher, advance_all, start_masks
from snugllm._engine.media_limits import MediaLimits
from snugllm._engine.messages import EngineOutput, EngineRequest, EngineStats
from snugllm._engine.scheduler.roster import Totals
from snugllm._engine.scheduler.scheduler import Scheduler
from snugllm._engine.scheduler.step_builder import Limits, Plan
from snugllm._engine.speculator import Speculator
from snugllm._engine.startup import plan_setup
from snugllm._engine.stats_log import StatsLog
from snugllm._engine.validation import RequestLimits, validate_request
from snugllm._errors import ConfigError
from snugllm._kv_cache.capacity import capacity, describe_host_tier
from snugllm._kv_cache.host_tier import HostTier
from snugllm._kv_cache.tables import SlabTables
from snugllm._runner.protocol import Runner, RunnerSetup
from snugllm._step import Sampling, StepResult, TokenMasks

logger = logging.getLogger(__name__)

_TRIAL_PROMPT_TOKENS = 4
_TRIAL_OUTPUT_TOKENS = 2


def start_runner(
    setup: RunnerSetup, on_failure: Callable[[Exception], None] | None = None, keys: Sequence[str] = ()
) -> Runner:
    """Ranks in other processes may fail between steps. Then a thread calls `on_failure`."""
    if setup.backend == "XLA":
        from snugllm._jax.runner import JaxRunner

        return JaxRunner(setup)
    if setup.placement.ranks > 1:
        return ParallelRunner(setup, start_group(setup, on_failure or _log_failure, keys))
    from snugllm._runner.torch_runner import TorchRunner

    return TorchRunner(setup)


def _log_failure(error: Exception) -> None:
    logger.error("All ranks have stopped. %s", error)


def _matchers(plan: Plan) -> list[tuple[int, GrammarMatcher]]:
    return [(row, r.matcher) for row, r in enumerate(plan.sampled) if r.matcher and not r.finished]


class Engine:
    """Once made, it has already generated tokens. One thread at a time may use it.

    With `overlap`, which is the default on a GPU, a step is scheduled while the one before it runs.
    Where a grammar is in it, its forward pass is queued as early, and only its sampling waits for the
    tokens of the step before. Other threads make the masks meanwhile, as this one plans the next step.
    """

    def __init__(
        self,
        options: EngineOptions,
        make_runner: Callable[[RunnerSetup], Runner] = start_runner,
        overlap: bool | None = None,
    ) -> None:
        if options.node_rank:
            raise ConfigError(
                "Only the host with node_rank 0 takes requests. Run `snugllm serve` on the others."
            )
        setup = plan_setup(options)
        self.spec = setup.whole_spec or setup.spec
        self.layout = setup.layout
        self.runner = make_runner(setup)
        self._closed = False
        self._scheduler: Scheduler
        self._prefix_caching = options.enable_prefix_caching
        self._host_slabs = setup.host_slabs
        self._slab_bytes = setup.layout.slab_bytes * setup.placement.ranks
        self._depth = 2 if (setup.device != "cpu" if overlap is None else overlap) else 1
        self._in_flight: deque[tuple[Plan, Callable[[], StepResult], float]] = deque()  # and when it began
        self._masks: Callable[[], TokenMasks] | None = None  # what the oldest of those awaits
        self._stats_log: StatsLog | None = None
        try:
            self.max_model_len = fit_length(options, self.layout, self.runner.num_slabs, setup.max_model_len)
            chunk = setup.max_num_batched_tokens
            media = MediaLimits(setup.media, chunk, self.layout, self.runner.num_slabs - 1)
            self.limits = RequestLimits(self.spec.vocab_size, self.max_model_len, options.max_logprobs, media)
            self._batch_limits = Limits(
                self.max_model_len,
                setup.max_num_seqs,
                chunk,
                setup.media.whole_kinds,
                options.long_prefill_token_threshold,
                setup.lora.places if setup.lora else 0,
                bool(setup.offload.expert_layers or setup.offload.dense_layers),
            )
            for line in capacity(self.layout, self.runner.num_slabs, self.max_model_len).describe():
                logger.info("%s", line)
            if setup.host_slabs:
                logger.info("%s", describe_host_tier(self.layout, setup.host_slabs, self.max_model_len))
            self._start_afresh(options, setup)
            self._run_trial()
            self._start_afresh(options, setup)
        except BaseException:
            self.close()
            raise
        if not options.disable_log_stats:
            self._stats_log = StatsLog(self.stats())

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.requests or self._in_flight)

    def add(self, request: EngineRequest, matcher: GrammarMatcher | None = None) -> None:
        """Queue a request, or raise RequestError and change nothing. One with a grammar needs its matcher."""
        assert (request.grammar is None) == (matcher is None)
        if self._closed:
            raise RuntimeError("This engine is closed. Make a new one.")
        assert request.adapter is None or self._batch_limits.max_loras
        validate_request(request, self.limits)
        self._scheduler.add(request, matcher)

    def abort(self, request_id: str) -> None:
        """Drop a request, which gives no further output. An id that is unknown or finished is ignored."""
        self._scheduler.abort(request_id)

    def step(self) -> list[EngineOutput]:
        """Wait for one step. If this raises, every request has been dropped."""
        if self._stats_log:
            self._stats_log.step_begins()
        try:
            outputs = self._advance()
        except BaseException:
            # The prefix index may now list rows that were never written.
            self._discard_steps()
            self._scheduler = self._empty_scheduler(self._scheduler.totals)
            raise
        if self._stats_log and self._stats_log.step_ends(busy=bool(self._scheduler.requests)):
            self._stats_log.log(self.stats())
        return outputs

    def stats(self) -> EngineStats:
        stats = replace(self._scheduler.stats(), slab_bytes=self._slab_bytes)
        return replace(stats, speculation=self._speculator.stats()) if self._speculator else stats

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix, the host tier's too. Running requests carry on."""
        self._scheduler.tables.index.clear()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._discard_steps()
            self.runner.close()

    def _advance(self) -> list[EngineOutput]:
        while len(self._in_flight) < self._depth and (plan := self._scheduler.schedule()):
            self._give_masks()
            submitted = perf_counter()
            self._in_flight.append((plan, self.runner.submit(plan.step), submitted))
            if len(self._in_flight) == 1:
                self._start_masks(plan)
        if not self._in_flight:
            return []
        self._give_masks()
        plan, wait, submitted = self._in_flight.popleft()
        result = wait()
        if self._speculator:
            self._speculator.observe(plan, result, submitted)
        if plan.step.awaits_masks:
            advance_all(_matchers(plan), result.token_ids)
        if self._in_flight:
            self._start_masks(self._in_flight[0][0])
        return self._scheduler.update(plan, result)

    def _start_masks(self, plan: Plan) -> None:
        """Called as a step becomes the oldest in flight, when every token before it is known."""
        if not plan.step.awaits_masks:
            return
        matchers = _matchers(plan)
        mask_bytes = matchers[0][1].compiled.mask_bytes if matchers else 0
        bits = self.runner.mask_memory((len(matchers) * (1 + plan.step.drafts), mask_bytes))
        if plan.step.drafts:
            self._masks = lambda: masks_through_drafts(matchers, self.runner.drafts(), bits)
        else:
            self._masks = start_masks(matchers, bits)

    def _give_masks(self) -> None:
        """As late as can be. The draw is short, and the device needs nothing else until the next step."""
        masks, self._masks = self._masks, None
        if masks:
            self.runner.sample(masks())

    def _discard_steps(self) -> None:
        with suppress(Exception):  # the failure that brought us here is the one to report
            self._give_masks()
        while self._in_flight:
            _, wait, _ = self._in_flight.popleft()
            with suppress(Exception):
                wait()

    def _start_afresh(self, options: EngineOptions, setup: RunnerSetup) -> None:
        self._speculator = Speculator(options, setup) if setup.speculation else None
        self._scheduler = self._empty_scheduler(Totals())

    def _empty_scheduler(self, totals: Totals) -> Scheduler:
        host = HostTier(self.layout, self._host_slabs, self._batch_limits.max_num_batched_tokens)
        tables = SlabTables(self.layout, self.runner.num_slabs, self._prefix_caching, host)
        return Scheduler(
            tables, self._batch_limits, totals, self._speculator.policy if self._speculator else None
        )

    def _run_trial(self) -> None:
        """A fault in prefill, decode or sampling shows now, and not in a user's first request."""
        length = min(_TRIAL_PROMPT_TOKENS, self.max_model_len - 1, self.spec.vocab_size)
        self.add(EngineRequest("trial", list(range(length)), _TRIAL_OUTPUT_TOKENS, Sampling()))
        while self.has_work:
            for output in self._advance():
                if output.error:
                    raise ConfigError(f"The trial generation at start-up failed. {output.error.message}")
