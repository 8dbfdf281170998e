"""Which slabs each running request holds, as it starts from a hit, grows, slides its windows and leaves."""

from bisect import bisect_right
from dataclasses import dataclass, field

import numpy as np

from snugllm._kv_cache.eviction import LruEviction
from snugllm._kv_cache.host_tier import HostTier
from snugllm._kv_cache.layout import NULL_SLAB, CacheLayout
from snugllm._kv_cache.prefix import HashChain, Hit, PrefixIndex
from snugllm._kv_cache.slabs import SlabPool
from snugllm._step import HostCopies, Ints

# A chat template rewrites the last few tokens of a prompt when it appends the next turn.
RESUME_SLACK = 32
# To make room for a long chunk's sliding rows, at most this share of the pool is taken from kept slabs.
_CHUNK_SHARE = 1 / 8


@dataclass(slots=True, eq=False)
class SlabTable:
    """One request's slabs. Group g holds `columns[g][first[g]:]`."""

    slot: int
    chain: HashChain
    columns: list[list[int]]
    first: list[int]
    resume_ranges: list[tuple[int, int]]  # lengths, least and most, at which a later prompt may pick up
    published: list[int]  # by group, the hash blocks that are in the prefix index
    ready: int = 0  # positions below this can be decoded with no bookkeeping
    loading: list[int] = field(default_factory=list)  # slabs from the host that no step has waited for yet


class SlabTables:
    """Changes the tables, and records each change for the runner's copy of them.

    Steps run in order, so a slab released before one step is planned may be overwritten by that step.
    """

    def __init__(
        self, layout: CacheLayout, slabs: int, prefix_caching: bool, host: HostTier | None = None
    ) -> None:
        self.pool = SlabPool(slabs, LruEviction())
        self.host = host or HostTier(layout)
        self.index = PrefixIndex(layout, self.pool, self.host.index if self.host.pool.size else None)
        self.prefix_caching = prefix_caching
        self.layout = layout
        self._groups = layout.groups
        self._sheds = any(group.window is not None for group in layout.groups)
        self._slabs_per_token = sum(1 / group.slab_tokens for group in layout.groups)
        self._updates: list[int] = []
        self._copies: list[int] = []
        self._taken = 0  # for the step being planned to write

    def slabs_to_start(self, hit: Hit, length: int) -> int:
        """Free slabs that a new request uses on its way to `length`: its global slabs and its windows."""
        needed = 0
        for g, group in enumerate(self._groups):
            needed += group.peak_slabs(length)
            if hit.length:
                # A window may slide off slabs that another request holds, which frees nothing.
                first = group.first_column(hit.length)
                lasting = max(group.first_column(length - 1) - first, 0)
                shared = hit.slabs[g][lasting : hit.length // group.slab_tokens - first]
                needed -= sum(slab > 0 and self.pool.holders[slab] > 0 for slab in shared)
        return needed

    def slabs_to_reach(self, table: SlabTable, length: int) -> int:
        """Further slabs that a request holds by the time it has decoded to `length`."""
        return sum(
            max(group.peak_slabs(length) - len(columns) + first, 0)
            for group, columns, first in zip(self._groups, table.columns, table.first, strict=True)
        )

    def gentle_chunk(self, limit: int) -> int:
        """The most tokens to prefill in a step, so that rows about to be shed flush little of the cache."""
        if not self._sheds:
            return limit
        # The tokens may end one prompt and begin another, and each rounds up to whole slabs.
        slabs = max(self.pool.spare - 2 * len(self._groups), self.pool.size * _CHUNK_SHARE, 1)
        return min(limit, int(slabs / self._slabs_per_token))

    def can_open(self, hit: Hit) -> bool:
        """Loads run before a step's slab copies, so they could overwrite the source of an earlier one."""
        return not (self._copies and hit.in_host)

    def open(self, slot: int, chain: HashChain, hit: Hit, prompt_length: int) -> SlabTable:
        """Start a table from a hit: share its full slabs, load the host's, and copy any that partly match."""
        ranges = [(prompt_length - RESUME_SLACK, prompt_length)]
        ranges += [(length, length) for length in (hit.length, hit.global_length) if length]
        first = [group.first_column(hit.length) for group in self._groups]
        whole = [hit.length // group.slab_tokens for group in self._groups]
        published = [
            n * g.slab_tokens // self.index.block_size for n, g in zip(whole, self._groups, strict=True)
        ]
        table = SlabTable(slot, chain, [[NULL_SLAB] * n for n in first], first, ranges, published)
        self._hold(hit)
        sources = []
        for g, slabs in enumerate(hit.slabs):
            for column, slab in enumerate(slabs, first[g]):
                if slab < 0:
                    self._load(table, g, slab, whole=column < whole[g])
                elif column < whole[g]:
                    self._append(table, g, slab)
                else:
                    sources.append((g, slab))
        # A source may become a target, since the runner reads all sources before it writes any.
        for _, source in sources:
            self.index.release(source, keep=False)
        for g, source in sources:
            self._copies += source, self._append(table, g, self._take_to_write())
        return table

    def furthest_end(self, table: SlabTable, start: int, end: int) -> int:
        """Shrink the chunk [start, end) to the slabs at hand."""
        ends = range(start + 1, end + 1)
        return start + bisect_right(ends, self.pool.free, key=lambda end: self._missing(table, end))

    def grow(self, table: SlabTable, end: int) -> bool:
        """Give every group slabs for the positions below `end`, or else change nothing. A chunk follows."""
        if self._missing(table, end) > self.pool.free:
            return False
        for g, group in enumerate(self._groups):
            for _ in range(group.slabs_for(end) - len(table.columns[g])):
                self._append(table, g, self._take_to_write())
        while table.loading:
            self.host.queue.wait_for(table.loading.pop())
        table.ready = end + -end % self.index.block_size
        return True

    def settle(self, table: SlabTable, computed: int) -> None:
        """Publish the rows below `computed`, and shed the slabs that no later position reads.

        Earlier steps than the one being planned must have written those rows.
        """
        self._publish(table, computed)
        for g, group in enumerate(self._groups):
            edge = group.first_column(computed)
            for column in range(table.first[g], edge):
                self.index.release(table.columns[g][column], keep=self._resumes_from(table, g, column))
            table.first[g] = edge

    def close(self, table: SlabTable, computed: int) -> None:
        """Release everything. The end of a request is a resume point, so all of it is kept."""
        self._publish(table, computed)
        # What is released first is reused first: the end, which the fewest other prompts share.
        for g in sorted(range(len(self._groups)), key=lambda g: self._groups[g].window is None):
            for slab in reversed(table.columns[g][table.first[g] :]):
                self.index.release(slab, keep=True)

    def take_changes(self) -> tuple[Ints, Ints]:
        """The table updates and slab copies since the last call, as a Step carries them."""
        updates, copies = self._updates, self._copies
        self._updates, self._copies = [], []
        return np.array(updates, np.int32).reshape(-1, 4), np.array(copies, np.int32).reshape(-1, 2)

    def take_host_copies(self, prefills: bool) -> HostCopies | None:
        """Call this before the step's own slabs are released, since it has yet to write them."""
        taken, self._taken = self._taken, 0
        if not self.host.pool.size:
            return None
        self.host.save_ahead(self.pool, self.index, taken, prefills)
        return self.host.queue.take()

    def _hold(self, hit: Hit) -> None:
        for slabs in hit.slabs:
            for slab in slabs:
                if slab < 0:
                    self.host.hold(slab)
                else:
                    self.pool.share(slab)
                    self.host.queue.wait_for(slab)

    def _load(self, table: SlabTable, g: int, host_slab: int, whole: bool) -> None:
        """Bring back a table's next column. Other requests can share a `whole` one at once."""
        column, slab = len(table.columns[g]), self._take()
        self.host.load(host_slab, slab, whole)
        table.loading.append(self._append(table, g, slab))
        if whole:
            blocks = self._groups[g].slab_tokens // self.index.block_size
            for index in range(column * blocks, (column + 1) * blocks):
                self.index.publish(g, table.chain[index], slab)

    def _take(self) -> int:
        unsaved = self.host.pool.size and not (self.pool.eviction.saved or self.pool.spare)
        slab, evicted = self.index.take()
        if unsaved:
            self.host.save(slab, evicted)
        return slab

    def _take_to_write(self) -> int:
        self._taken += 1
        self.host.queue.wait_for(slab := self._take())
        return slab

    def _missing(self, table: SlabTable, end: int) -> int:
        groups = zip(self._groups, table.columns, strict=True)
        return sum(max(group.slabs_for(end) - len(columns), 0) for group, columns in groups)

    def _append(self, table: SlabTable, g: int, slab: int) -> int:
        self._updates += g, table.slot, len(table.columns[g]), slab
        table.columns[g].append(slab)
        return slab

    def _publish(self, table: SlabTable, computed: int) -> None:
        if not self.prefix_caching:
            return
        size = self.index.block_size
        blocks = min(computed, len(table.chain.tokens)) // size  # the last token may still be on the device
        for g, group in enumerate(self._groups):
            for index in range(table.published[g], blocks):
                column = index * size // group.slab_tokens
                if table.first[g] <= column < len(table.columns[g]):  # precise copies cover only some columns
                    self.index.publish(g, table.chain[index], table.columns[g][column])
            table.published[g] = max(table.published[g], blocks)

    def _resumes_from(self, table: SlabTable, g: int, column: int) -> bool:
        """Whether a column lies in the window behind one of the request's resume points."""
        group = self._groups[g]
        return any(
            group.first_column(least - least % self.index.block_size) <= column < group.slabs_for(most)
            for least, most in table.resume_ranges
        )
