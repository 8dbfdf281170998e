"""Fills each step from one token budget: running requests first, then as many new ones as fit.

`schedule` may run one step ahead of `update`. It assumes that no request stops in the step in flight,
and `update` drops whatever was computed for one that did. Nor does it know how many of that step's drafts
will be accepted: it takes slabs for the longest outcome, and publishes and sheds them by the shortest.
"""

from dataclasses import dataclass

import numpy as np

from snugllm._engine.grammar.matcher import GrammarMatcher
from snugllm._engine.messages import EngineOutput, EngineRequest, EngineStats, Failure
from snugllm._engine.scheduler.adapter_turns import AdapterTurns
from snugllm._engine.scheduler.admission import FairOrder
from snugllm._engine.scheduler.draft_counts import DraftPolicy
from snugllm._engine.scheduler.request import Request
from snugllm._engine.scheduler.step_builder import Plan, Prefill, StepBuilder
from snugllm._errors import RequestError
from snugllm._kv_cache.prefix import Hit
from snugllm._kv_cache.tables import SlabTable, SlabTables
from snugllm._step import BAD_LOGITS, LAST_SAMPLED, Arrival, Media, MediaKind, StepResult

# A request is admitted only if it and all running ones can then decode this many more tokens.
# Otherwise it would be the next to be preempted, and its prefill would be wasted.
HEADROOM_TOKENS = 64
# Beside a stream, each prompt adds this part of the token budget to a step, or the least if that is more.
_STREAM_CHUNKS = 8
_LEAST_CHUNK = 128
_LOOK_AHEAD = 8  # long prompts in the queue that a short one may pass
_LONG_LOAD_BYTES = 2**26  # decodes go on beside a load from the host that is longer: a few milliseconds

_NOT_FINITE = (
    "The logits were NaN or infinite. Check that logit_bias and min_tokens leave some token, check the "
    'weights, or use dtype="bfloat16" if it is float16.'
)


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    whole_media: frozenset[MediaKind] = frozenset()  # no chunk may end inside one of these
    long_prefill_token_threshold: int = 0  # what each prompt adds to a step that decodes; 0 is the default
    max_loras: int = 0


@dataclass
class Totals:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    host_hit_tokens: int = 0
    saved_slabs: int = 0
    loaded_slabs: int = 0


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
        self.running: dict[Request, SlabTable] = {}  # oldest first; only one can be part prefilled
        self._waiting = FairOrder()
        self._adapters = AdapterTurns(limits.max_loras, limits.max_num_seqs)
        self._drafts = drafts
        self._lookback = 0 if drafts is None else 1  # a drafter attends from the last cached position
        self._limits = limits
        self._slots = list(reversed(range(limits.max_num_seqs)))
        self._stalled = False  # the head of the queue did not fit, and no slabs have come free since

    def add(self, message: EngineRequest, matcher: GrammarMatcher | None = None) -> None:
        if message.request_id in self.requests:
            raise RequestError(f"Request id {message.request_id!r} is in use. Give each request its own id.")
        request = Request(message, self._limits.max_model_len, self.tables.index.block_size, matcher)
        self.requests[request.id] = request
        self._waiting.add(request)

    def abort(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            self._finish(request)

    def schedule(self) -> Plan | None:
        """The next step, or None if nothing can run until the step in flight comes back."""
        builder = StepBuilder()
        if unparked := self._adapters.unpark():
            self._waiting.put_back(unparked)
            self._stalled = False
        if self._waiting and (self._stalled or not self._slots):
            self._make_way()
        prefilling = self._decode(builder)
        if not builder.short_of_slabs and (prefilling or self._waiting):
            self._read_prompts(builder, prefilling)
        if not builder.decoding and not builder.prefills:
            return None
        if self._drafts and not (builder.prefills or builder.arrivals or builder.short_of_slabs):
            self._add_drafts(builder, self._drafts)
        plan = builder.finish(*self.tables.take_changes(), self.tables.take_host_copies())
        if copies := plan.step.host_copies:
            loads = int((copies.rows[:, 0] < 0).sum())
            self.totals.loaded_slabs += loads
            self.totals.saved_slabs += len(copies.rows) - loads
        # The step is complete, so what it writes can be shared by later ones, and what it frees reused.
        for chunk in builder.prefills:
            lookback = self._lookback * chunk.request.decoding
            self.tables.settle(self.running[chunk.request], chunk.end - lookback)
            self._stalled = False
        for request in builder.leaving:
            self._vacate(request)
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
        waiting = len(self._waiting) + len(self._adapters.parked)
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
            self._preempt(victim := self._waiting.victim(self.running))
            if victim is request:
                return False
        return True

    def _make_way(self) -> None:
        if victim := self._waiting.over_share(self.running):
            self._preempt(victim)

    def _preempt(self, victim: Request) -> None:
        self._vacate(victim)
        self._waiting.put_back([victim])
        self.totals.preemptions += 1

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

    def _read_prompts(self, builder: StepBuilder, prefilling: Request | None) -> None:
        """Prompts are read one after another, but short ones may pass one that fills whole steps."""
        budget = self._prompt_budget(builder, prefilling)
        if prefilling:
            is_long = len(prefilling.tokens) - prefilling.computed > budget
            if is_long and not self._whole_media(prefilling, prefilling.computed):
                self._admit(builder, budget // 2, whole_only=True)
            if not self._prefill(builder, prefilling, budget - builder.prefill_tokens):
                return
        self._admit(builder, budget - builder.prefill_tokens)

    def _prompt_budget(self, builder: StepBuilder, prefilling: Request | None) -> int:
        """Decodes wait for the whole step, so no one prompt may make it much longer."""
        limits = self._limits
        budget = limits.max_num_batched_tokens - len(builder.decoding)
        each = limits.long_prefill_token_threshold
        if not each and any(request.streamed for request in builder.decoding):
            each = max(limits.max_num_batched_tokens // _STREAM_CHUNKS, _LEAST_CHUNK)
        if each and builder.decoding:
            prompts = bool(prefilling) + min(self._waiting.groups_besides(prefilling), len(self._slots))
            budget = min(budget, each * prompts)
        return self.tables.gentle_chunk(budget)

    def _prefill(self, builder: StepBuilder, request: Request, budget: int) -> bool:
        """Run as much of a request as the budget and the free slabs allow. Returns whether that is all."""
        if request.restoring and builder.decoding:
            builder.restoring = request
            return False
        request.restoring = False
        table, start, length = self.running[request], request.computed, len(request.tokens)
        end = self.tables.furthest_end(table, start, min(start + budget, length))
        for item in self._whole_media(request, start):
            if item.start < end < item.end:
                end = item.start if start < item.start else self._end_for(builder, table, start, item)
        if end == start:
            return False
        self.tables.grow(table, end)
        builder.prefills.append(Prefill(request, table.slot, start, end))
        request.computed = end
        if end < length:
            return False
        request.awaited += 1
        request.decoding = True
        if length + 1 == request.max_length:
            builder.leaving.append(request)
        return True

    def _whole_media(self, request: Request, start: int) -> list[Media]:
        return [item for item in request.media if item.end > start and item.kind in self._limits.whole_media]

    def _end_for(self, builder: StepBuilder, table: SlabTable, start: int, item: Media) -> int:
        """A chunk that begins with an input takes all of it or nothing. Only the hard limits stop it."""
        tokens = len(builder.decoding) + builder.prefill_tokens
        reach = min(start + self._limits.max_num_batched_tokens - tokens, item.end)
        return item.end if self.tables.furthest_end(table, start, reach) == item.end else start

    def _admit(self, builder: StepBuilder, budget: int, whole_only: bool = False) -> None:
        """Start waiting requests in order, until one does not fit or does not finish its prefill."""
        if self._stalled or not (self._waiting and self._slots and budget > 0):
            return
        headroom = sum(
            self.tables.slabs_to_reach(table, _horizon(request)) for request, table in self.running.items()
        )
        underway = {self._next_block(chunk.request, chunk.start) for chunk in builder.prefills}
        passed: list[Request] = []
        while self._waiting and self._slots and budget > 0:
            if len(passed) >= (_LOOK_AHEAD if whole_only else len(self._slots)):
                break
            request = self._waiting.first()
            if request.awaited:  # preempted, and its last token has yet to come back
                break
            if not self._adapters.has_place(request):
                self._waiting.remove(request)
                self._adapters.parked[request] = None
                continue
            hit = self._find_room(request, headroom)
            if hit is None:
                self._stalled = True
                break
            if not self.tables.can_open(hit):
                break
            self._waiting.remove(request)
            block = self._next_block(request, hit.length)
            # In one step, a follower can share these rows instead of repeating them.
            follows = block and block in underway and self._reads_cache(request)
            if follows or (whole_only and not self._runs_whole(request, hit, budget)):
                passed.append(request)
                continue
            underway.add(block)
            table = self._give_slot(builder, request, hit)
            loading = len(table.loading) * self.tables.layout.slab_bytes
            request.restoring = loading > _LONG_LOAD_BYTES and not whole_only
            if not self._prefill(builder, request, budget):
                break
            budget -= len(request.tokens) - hit.length
            headroom += self.tables.slabs_to_reach(table, _horizon(request))
        self._waiting.put_back(passed)

    def _runs_whole(self, request: Request, hit: Hit, budget: int) -> bool:
        length = len(request.tokens)
        new = sum(g.slabs_for(length) - hit.length // g.slab_tokens for g in self.tables.layout.groups)
        return length - hit.length <= budget and new + sum(map(len, hit.slabs)) <= self.tables.pool.free

    def _find_room(self, request: Request, headroom: int) -> Hit | None:
        """The request's cached start, if the rest of it fits."""
        room = self.tables.pool.free - headroom
        if request.slabs_wanted > room:  # spares a long prompt the look-up
            return None
        hit = Hit()
        if self._reads_cache(request):
            hit = self.tables.index.find(request.chain, len(request.tokens) - 1)
        request.slabs_wanted = self.tables.slabs_to_start(hit, _horizon(request))
        for item in self._whole_media(request, hit.length):
            at_once = self.tables.layout.slabs_for_chunk(item.start, item.end)
            request.slabs_wanted = max(request.slabs_wanted, at_once)
        return hit if request.slabs_wanted <= room else None

    def _give_slot(self, builder: StepBuilder, request: Request, hit: Hit) -> SlabTable:
        if not request.started:
            self._count_start(request, hit)
        table = self.tables.open(self._slots.pop(), request.chain, hit, request.prompt_length)
        self.running[request] = table
        self._waiting.started(request)
        request.computed, request.slabs_wanted, request.decoding = hit.length, 0, False
        tokens = np.array(request.tokens, np.int32)
        place = self._adapters.start(request, builder.adapter_loads)
        builder.arrivals.append(Arrival(table.slot, request.sampling, tokens, request.prompt_length, place))
        return table

    def _count_start(self, request: Request, hit: Hit) -> None:
        request.start(hit.length)
        self.totals.prompt_tokens += request.prompt_length
        if self._reads_cache(request):
            self.totals.prefix_queried_tokens += request.prompt_length
            self.totals.prefix_hit_tokens += hit.length
        if hit.in_host:
            on_device = self.tables.index.without_host().find(request.chain, hit.length)
            self.totals.host_hit_tokens += hit.length - on_device.length

    def _reads_cache(self, request: Request) -> bool:
        return self.tables.prefix_caching and request.sampling.prompt_logprobs is None

    def _next_block(self, request: Request, position: int) -> bytes | None:
        """The hash of the block that holds `position`, if a hit could include it."""
        index = position // self.tables.index.block_size
        whole = (index + 1) * self.tables.index.block_size < len(request.tokens)
        return request.chain[index] if whole and self.tables.prefix_caching else None

    def _vacate(self, request: Request) -> None:
        table = self.running.pop(request)
        self._waiting.stopped(request)
        self._adapters.stop(request)
        self.tables.close(table, request.computed)
        self._slots.append(table.slot)
        self._stalled = False

    def _finish(self, request: Request) -> None:
        if request in self.running:
            self._vacate(request)
        elif request in self._waiting:
            self._waiting.remove(request)
            self._stalled = False
        self._adapters.parked.pop(request, None)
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


def _horizon(request: Request) -> int:
    """The length that admission keeps room for. A request's last token is never run, so it takes none."""
    return min(len(request.tokens) + HEADROOM_TOKENS, request.max_length - 1)
