"""A second pool, in the host's memory, for the kept slabs that the device evicts.

It has a prefix index of its own under the same hashes, so whatever keeps prompts apart there does so here.
Outside this file, its slabs are numbered from -1 down.
"""

from snugllm._kv_cache.copy_queue import CopyQueue
from snugllm._kv_cache.eviction import LruEviction
from snugllm._kv_cache.layout import NULL_SLAB, CacheLayout
from snugllm._kv_cache.prefix import Listing, PrefixIndex
from snugllm._kv_cache.slabs import SlabPool

# Slabs that are saved ahead of their eviction lie in both pools, so they get only this share of the tier.
_AHEAD_SHARE = 1 / 4
_CATCH_UP_BYTES = 2**24  # crosses a slow link within the shortest step
_LEAD_BYTES = 2**29
_LEAD_SLABS_A_STEP = 64  # the host lists these while it would wait for the shortest step


class HostTier:
    """Decides what is copied. With no slabs, it copies nothing.

    A step that overwrites an unsaved slab must wait for its copy. So a step's worth is saved ahead of time.
    Small slabs cost the host more than the link, and the host is busiest with prompts. So steps that only
    decode build up a longer lead, which prompts then use up.
    """

    def __init__(self, layout: CacheLayout, slabs: int = 0, step_tokens: int = 0) -> None:
        self.pool = SlabPool(slabs + 1, LruEviction())
        self.index = PrefixIndex(layout, self.pool)
        self.queue = CopyQueue()
        self._ahead = min(layout.slabs_for_chunk(0, step_tokens), int(slabs * _AHEAD_SHARE))
        self._lead = min(_LEAD_BYTES // layout.slab_bytes, int(slabs * _AHEAD_SHARE))
        self._catch_up = max(_CATCH_UP_BYTES // layout.slab_bytes, 1)

    def save(self, slab: int, listing: Listing | None) -> bool:
        """Have the host keep the rows of a kept slab of the device. Returns whether that takes a copy."""
        assert listing is not None
        if (copy := self.index.adopt(listing)) == NULL_SLAB:
            return False
        self.queue.add(slab, -copy)
        return True

    def save_ahead(self, pool: SlabPool, index: PrefixIndex, taken: int, prefills: bool) -> None:
        """Save the device's next victims, at the pace of the slabs that this step has `taken` to write.

        So the copies end before the step does. Its tokens cross the same link, and would queue behind them.
        """
        copies = 2 * taken + self._catch_up
        wanted = self._ahead
        if not prefills:
            lead = min(self._lead, int(pool.size * _AHEAD_SHARE), pool.ready + _LEAD_SLABS_A_STEP)
            wanted = max(wanted, lead)
        for _ in range(min(wanted, pool.free) - pool.ready):
            slab = pool.eviction.save_next()
            copies -= self.save(slab, index.listing(slab))
            if not copies:
                break

    def hold(self, host_slab: int) -> None:
        """Protect a hit's slab from the saves that make room for it, until it is loaded."""
        self.pool.share(-host_slab)

    def load(self, host_slab: int, slab: int, whole: bool) -> None:
        """Where the device now caches the `whole` of it, the host's copy is the first to be reused."""
        self.queue.add(host_slab, slab)
        cached = self.index.listing(-host_slab) is not None
        self.pool.release(-host_slab, cached, kept=not whole)
