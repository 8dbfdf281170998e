"""Drives the real scheduler over a fake runner, and audits the cache's books."""

from collections import Counter, defaultdict, deque

from snugllm._engine.messages import EngineRequest
from snugllm._engine.scheduler.scheduler import Scheduler
from snugllm._engine.scheduler.step_builder import Limits
from snugllm._kv_cache.host_tier import HostTier
from snugllm._kv_cache.layout import NULL_SLAB
from snugllm._kv_cache.tables import SlabTables
from snugllm._step import Sampling
from support.fake_runner import FakeRunner, RandomDraftCounts


class Simulation:
    def __init__(
        self,
        layout,
        slabs,
        max_model_len,
        *,
        seqs=8,
        tokens=256,
        caching=True,
        overlap=True,
        runner=None,
        whole=(),
        drafts=(),
        threshold=0,
        host_slabs=0,
        loras=0,
        fetches_weights=False,
    ):
        self.layout = layout
        self.limits = Limits(
            max_model_len, min(seqs, tokens), tokens, frozenset(whole), threshold, loras, fetches_weights
        )
        self.tables = SlabTables(layout, slabs, caching, HostTier(layout, host_slabs, tokens))
        self.scheduler = Scheduler(
            self.tables, self.limits, drafts=RandomDraftCounts(drafts) if drafts else None
        )
        self._slack = 2 * max(drafts) + 1 + self.tables.index.block_size if drafts else 0
        self.runner = runner or FakeRunner(layout, slabs, max_model_len, host_slabs=host_slabs)
        self.audited = isinstance(self.runner, FakeRunner)
        self.outputs = defaultdict(list)
        self._depth = 2 if overlap else 1
        self._in_flight = deque()

    @property
    def has_work(self):
        return bool(self.scheduler.requests or self._in_flight)

    def add(
        self, name, prompt, max_tokens=1, salt=None, group=None, streamed=False, adapter=None, **sampling
    ):
        fields = name, list(prompt), max_tokens, Sampling(**sampling), salt
        self.scheduler.add(EngineRequest(*fields, group=group, streamed=streamed, adapter=adapter))

    def step(self):
        while len(self._in_flight) < self._depth and (plan := self.scheduler.schedule()):
            assert len(plan.step.token_ids) * (1 + plan.step.drafts) <= self.limits.max_num_batched_tokens
            self._in_flight.append((plan, self.runner.submit(plan.step)))
        assert self._in_flight or not self.scheduler.requests, "requests wait for ever"
        if self._in_flight:
            plan, wait = self._in_flight.popleft()
            for output in self.scheduler.update(plan, wait()):
                self.outputs[output.request_id].append(output)
        if self.audited:
            self.audit()

    def drain(self):
        while self.has_work:
            self.step()

    def run(self, name, prompt, max_tokens=1, **options):
        """Run one request to its end. Returns its cached tokens."""
        self.add(name, prompt, max_tokens, **options)
        self.drain()
        return self.outputs[name][0].cached_tokens

    def generated(self, name):
        return [token for output in self.outputs[name] for token in output.token_ids]

    def audit(self):
        assert sum(not r.decoding for r in self.scheduler.running) <= 1, "two prompts are part read"
        pool, references = self.tables.pool, Counter()
        for request, table in self.scheduler.running.items():
            for group, columns, first in zip(self.layout.groups, table.columns, table.first, strict=True):
                references.update(columns[first:])
                window_start = 0 if group.window is None else max(request.computed - group.window + 1, 0)
                window_start = max(window_start, group.first_column(0) * group.slab_tokens)
                assert first * group.slab_tokens <= window_start, "released a slab inside the window"
                most = group.peak_slabs(request.computed + 1 + self._slack, 1 + self._slack)
                assert len(columns) - first <= most, "a slab was not shed"
                for slab in columns[max(request.computed // group.slab_tokens, first) :]:
                    assert pool.holders[slab] == 1, "a slab is shared before it is full"
        _audit_pool(pool, references)
        _audit_pool(self.tables.host.pool, Counter())


def _audit_pool(pool, references):
    states = [*references, *pool.blank, *pool.eviction.shed, *pool.eviction.saved, *pool.eviction.kept]
    assert sorted(states) == list(range(NULL_SLAB + 1, pool.size + 1)), "a slab is not in exactly one state"
    assert pool.holders == [references.get(slab, 0) for slab in range(pool.size + 1)]
