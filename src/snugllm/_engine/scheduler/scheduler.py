"""Fills each step from one token budget: running requests first, then as many new ones as fit.

`schedule` may run one step ahead of `update`. It assumes that no request stops in the step in flight,
and `update` drops whatever was computed for one that did. Nor does it know how many of that step's drafts
will be accepted: it takes slabs for the longest outcome, and publishes and sheds them by the shortest.
"""

from snugllm._engine.grammar.matcher import GrammarMatcher
from snugllm._engine.messages import EngineOutput, EngineRequest, EngineStats, Failure
from snugllm._engine.scheduler.draft_counts import DraftPolicy
from snugllm._engine.scheduler.prompt_reader import PromptReader
from snugllm._engine.scheduler.request import Request
from snugllm._engine.scheduler.roster import Roster, Totals
from snugllm._engine.scheduler.step_builder import Limits, Plan, StepBuilder
from snugllm._errors import RequestError
from snugllm._kv_cache.tables import SlabTable, SlabTables
from snugllm._step import BAD_LOGITS, LAST_SAMPLED, StepResult

_NOT_FINITE = (
    "The logits were NaN or infinite. Check that logit_bias and min_tokens leave some token, check the "
    'weights, or use dtype="bfloat16" if it is float16.'
)


class Scheduler:
    """The pool must hold one request of full length. Then the oldest request always advances."""

    def __init__(
        self,
        tables: SlabTables,
        limits: Limits,
        totals: Totals | None = None,
        drafts: DraftPolicy | None = None,
    ) -> None:
        self.tables = tables
        self.totals = totals or Totals()
        self.requests: dict[str, Request] = {}  # all that are unfinished
        self._roster = Roster(tables, limits, self.totals)
        self.running = self._roster.running
        self._prompts = PromptReader(self._roster, tables, limits, self.totals)
        self._drafts = drafts
        self._lookback = 0 if drafts is None else 1  # a drafter attends from the last cached position
        self._limits = limits

    def add(self, message: EngineRequest, matcher: GrammarMatcher | None = None) -> None:
        if message.request_id in self.requests:
            raise RequestError(f"Request id {message.request_id!r} is in use. Give each request its own id.")
        request = Request(message, self._limits.max_model_len, self.tables.index.block_size, matcher)
        self.requests[request.id] = request
        self._roster.waiting.add(request)

    def abort(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            self._finish(request)

    def schedule(self) -> Plan | None:
        """The next step, or None if nothing can run until the step in flight comes back."""
        builder, roster = StepBuilder(), self._roster
        roster.take_turns()
        prefilling = self._decode(builder)
        if not builder.short_of_slabs and (prefilling or roster.waiting):
            self._prompts.read(builder, prefilling)
        if not builder.decoding and not builder.prefills:
            return None
        if self._drafts and not (builder.prefills or builder.arrivals or builder.short_of_slabs):
            self._add_drafts(builder, self._drafts)
        plan = builder.finish(
            *self.tables.take_changes(), self.tables.take_host_copies(bool(builder.prefills))
        )
        if copies := plan.step.host_copies:
            loads = int((copies.rows[:, 0] < 0).sum())
            self.totals.loaded_slabs += loads
            self.totals.saved_slabs += len(copies.rows) - loads
        # The step is complete, so what it writes can be shared by later ones, and what it frees reused.
        for chunk in builder.prefills:
            lookback = self._lookback * chunk.request.decoding
            self.tables.settle(self.running[chunk.request], chunk.end - lookback)
            roster.stalled = False
        for request in builder.leaving:
            roster.vacate(request)
        return plan

    def update(self, plan: Plan, result: StepResult) -> list[EngineOutput]:
        """Take in a step's result. Results must come in the order of their steps."""
        for (request, start), scores in zip(plan.scored, result.scorings, strict=True):
            request.add_scores(start, scores)
        if plan.restoring and not result.loading:
            plan.restoring.restoring = False
        outputs = []
        generated, drafts = 0, plan.step.drafts
        for row, (request, tokens) in enumerate(zip(plan.sampled, result.token_ids.tolist(), strict=True)):
            request.awaited -= 1
            if drafts:
                tokens = [token for token in tokens if token >= BAD_LOGITS]
                request.unverified -= drafts
                request.computed += len(tokens) - 1
            if tokens[-1] == BAD_LOGITS:
                outputs += self._fail(request)
            elif not request.finished:
                output = request.add_tokens(tokens, result.logprobs, row * (1 + drafts))
                outputs.append(output)
                generated += len(output.token_ids)
                if output.finish_reason:
                    self._finish(request)
        self.totals.generated_tokens += generated
        return outputs

    def stats(self) -> EngineStats:
        pool, host = self.tables.pool, self.tables.host.pool
        waiting = len(self._roster.waiting) + len(self._roster.adapters.parked)
        return EngineStats(
            running=len(self.requests) - waiting,
            waiting=waiting,
            slabs_held=pool.size - pool.free,
            slabs_total=pool.size,
            host_slabs_used=len(host.eviction),
            host_slabs_total=host.size,
            **vars(self.totals),
        )

    def _decode(self, builder: StepBuilder) -> Request | None:
        """Give each running request its next token. Returns the one that is still prefilling, if any."""
        running, prefilling = self.running, None
        for request, table in list(running.items()):
            if request not in running:  # preempted just now
                continue
            if not request.decoding:
                prefilling = request
                continue
            position = request.computed
            furthest = position + request.unverified
            if furthest + 1 >= request.max_length:  # the step in flight may bring its last token
                continue
            if furthest >= table.ready and not self._make_room(builder, request, table):
                continue
            builder.decoding.append(request)
            builder.slots.append(table.slot)
            builder.starts.append(position)
            builder.token_ids.append(LAST_SAMPLED if request.awaited else request.tokens[position])
            request.computed = position + 1
            request.awaited += 1
            if position + 2 == request.max_length:
                builder.leaving.append(request)
        return prefilling

    def _make_room(self, builder: StepBuilder, request: Request, table: SlabTable) -> bool:
        """Find slabs for one more token, by preempting requests if need be, which may include this one."""
        self.tables.settle(table, request.computed - self._lookback)
        if self.tables.grow(table, request.computed + request.unverified + 1):
            return True
        builder.short_of_slabs = True
        if request.unverified:  # once its length is known, it may need none
            return False
        self.tables.settle(table, request.computed)
        while not self.tables.grow(table, request.computed + 1):
            self._roster.preempt(victim := self._roster.waiting.victim(self.running))
            if victim is request:
                return False
        return True

    def _add_drafts(self, builder: StepBuilder, policy: DraftPolicy) -> None:
        """Drafts take only what is free of the budget and the slabs. No request is preempted for them."""
        requests, limits = builder.decoding, self._limits
        ends = [request.computed + request.unverified for request in requests]
        most = min(limits.max_model_len - 1 - max(ends), limits.max_num_batched_tokens // len(requests) - 1)
        drafts = policy.choose(len(requests), most)
        for request, end in zip(requests, ends, strict=True):
            if end + drafts > (table := self.running[request]).ready:
                self.tables.settle(table, request.computed - 1 - self._lookback)
                if not self.tables.grow(table, end + drafts):
                    return
        builder.drafts = drafts
        for request in requests:
            request.unverified += drafts

    def _finish(self, request: Request) -> None:
        self._roster.remove(request)
        del self.requests[request.id]
        request.finished = True

    def _fail(self, request: Request) -> list[EngineOutput]:
        """End a request whose logits were not finite. Any of its rows may be the cause, so none is reused."""
        outputs = []
        if not request.finished:
            self._finish(request)
            failure = Failure("engine", _NOT_FINITE)
            outputs.append(EngineOutput(request.id, [], finish_reason="error", error=failure))
        self.tables.index.forget_chain(request.chain)
        return outputs
