"""Spends what decodes leave of a step on prompts: which requests start, and how much of each is read."""

from snugllm._engine.scheduler.request import Request
from snugllm._engine.scheduler.roster import Roster, Totals
from snugllm._engine.scheduler.step_builder import Limits, Prefill, StepBuilder
from snugllm._kv_cache.prefix import Hit
from snugllm._kv_cache.tables import SlabTable, SlabTables
from snugllm._step import Media

# A request is admitted only if it and all running ones can then decode this many more tokens.
# Otherwise it would be the next to be preempted, and its prefill would be wasted.
HEADROOM_TOKENS = 64
# Beside a stream, each prompt adds this part of the token budget to a step, or the least if that is more.
_STREAM_CHUNKS = 8
_LEAST_CHUNK = 128
_LOOK_AHEAD = 8  # long prompts in the queue that a short one may pass
_LONG_LOAD_BYTES = 2**26  # decodes go on beside a load from the host that is longer: a few milliseconds


class PromptReader:
    def __init__(self, roster: Roster, tables: SlabTables, limits: Limits, totals: Totals) -> None:
        self._roster, self._tables, self._limits, self._totals = roster, tables, limits, totals

    def read(self, builder: StepBuilder, prefilling: Request | None) -> None:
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
        if not (each or limits.fetches_weights) and any(request.streamed for request in builder.decoding):
            each = max(limits.max_num_batched_tokens // _STREAM_CHUNKS, _LEAST_CHUNK)
        if each and builder.decoding:
            others = min(self._roster.waiting.groups_besides(prefilling), len(self._roster.free_slots))
            budget = min(budget, each * (bool(prefilling) + others))
        return budget if limits.fetches_weights else self._tables.gentle_chunk(budget)

    def _prefill(self, builder: StepBuilder, request: Request, budget: int) -> bool:
        """Run as much of a request as the budget and the free slabs allow. Returns whether that is all."""
        if request.restoring and builder.decoding:
            builder.restoring = request
            return False
        request.restoring = False
        table, start, length = self._roster.running[request], request.computed, len(request.tokens)
        end = self._tables.furthest_end(table, start, min(start + budget, length))
        for item in self._whole_media(request, start):
            if item.start < end < item.end:
                end = item.start if start < item.start else self._end_for(builder, table, start, item)
        if end == start:
            return False
        self._tables.grow(table, end)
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
        return item.end if self._tables.furthest_end(table, start, reach) == item.end else start

    def _admit(self, builder: StepBuilder, budget: int, whole_only: bool = False) -> None:
        """Start waiting requests in order, until one does not fit or does not finish its prefill."""
        roster, waiting = self._roster, self._roster.waiting
        if roster.stalled or not (waiting and roster.free_slots and budget > 0):
            return
        headroom = sum(
            self._tables.slabs_to_reach(table, _horizon(request)) for request, table in roster.running.items()
        )
        underway = {self._next_block(chunk.request, chunk.start) for chunk in builder.prefills}
        passed: list[Request] = []
        while waiting and roster.free_slots and budget > 0:
            if len(passed) >= (_LOOK_AHEAD if whole_only else len(roster.free_slots)):
                break
            request = waiting.first()
            if request.awaited:  # preempted, and its last token has yet to come back
                break
            if not roster.adapters.has_place(request):
                roster.park(request)
                continue
            hit = self._find_room(request, headroom)
            if hit is None:
                roster.stalled = True
                break
            if not self._tables.can_open(hit):
                break
            waiting.remove(request)
            block = self._next_block(request, hit.length)
            # In one step, a follower can share these rows instead of repeating them.
            follows = block and block in underway and self._reads_cache(request)
            if follows or (whole_only and not self._runs_whole(request, hit, budget)):
                passed.append(request)
                continue
            underway.add(block)
            if not request.started:
                self._count_start(request, hit)
            table = roster.start(builder, request, hit)
            loading = len(table.loading) * self._tables.layout.slab_bytes
            request.restoring = loading > _LONG_LOAD_BYTES and not whole_only
            if not self._prefill(builder, request, budget):
                break
            budget -= len(request.tokens) - hit.length
            headroom += self._tables.slabs_to_reach(table, _horizon(request))
        waiting.put_back(passed)

    def _runs_whole(self, request: Request, hit: Hit, budget: int) -> bool:
        length = len(request.tokens)
        new = sum(g.slabs_for(length) - hit.length // g.slab_tokens for g in self._tables.layout.groups)
        return length - hit.length <= budget and new + sum(map(len, hit.slabs)) <= self._tables.pool.free

    def _find_room(self, request: Request, headroom: int) -> Hit | None:
        """The request's cached start, if the rest of it fits."""
        room = self._tables.pool.free - headroom
        if request.slabs_wanted > room:  # spares a long prompt the look-up
            return None
        hit = Hit()
        if self._reads_cache(request):
            hit = self._tables.index.find(request.chain, len(request.tokens) - 1)
        request.slabs_wanted = self._tables.slabs_to_start(hit, _horizon(request))
        for item in self._whole_media(request, hit.length):
            at_once = self._tables.layout.slabs_for_chunk(item.start, item.end)
            request.slabs_wanted = max(request.slabs_wanted, at_once)
        return hit if request.slabs_wanted <= room else None

    def _count_start(self, request: Request, hit: Hit) -> None:
        request.start(hit.length)
        self._totals.prompt_tokens += request.prompt_length
        if self._reads_cache(request):
            self._totals.prefix_queried_tokens += request.prompt_length
            self._totals.prefix_hit_tokens += hit.length
        if hit.in_host:
            on_device = self._tables.index.without_host().find(request.chain, hit.length)
            self._totals.host_hit_tokens += hit.length - on_device.length

    def _reads_cache(self, request: Request) -> bool:
        return self._tables.prefix_caching and request.sampling.prompt_logprobs is None

    def _next_block(self, request: Request, position: int) -> bytes | None:
        """The hash of the block that holds `position`, if a hit could include it."""
        index = position // self._tables.index.block_size
        whole = (index + 1) * self._tables.index.block_size < len(request.tokens)
        return request.chain[index] if whole and self._tables.prefix_caching else None


def _horizon(request: Request) -> int:
    """The length that admission keeps room for. A request's last token is never run, so it takes none."""
    return min(len(request.tokens) + HEADROOM_TOKENS, request.max_length - 1)
