"""Reference counts of slabs."""

from snugllm._kv_cache.eviction import LruEviction
from snugllm._kv_cache.layout import NULL_SLAB


class SlabPool:
    """Every slab but the null slab is held by some tables, or blank, or cached until `eviction` picks it."""

    def __init__(self, slabs: int, eviction: LruEviction) -> None:
        self.size = slabs - 1
        self.holders = [0] * slabs
        self.blank = list(range(slabs - 1, NULL_SLAB, -1))
        self.eviction = eviction

    @property
    def spare(self) -> int:
        """Slabs that can be taken at no real loss."""
        return len(self.blank) + self.eviction.spare

    @property
    def ready(self) -> int:
        """Slabs that can be taken before the host tier must save one."""
        return len(self.blank) + self.eviction.ready

    @property
    def free(self) -> int:
        return len(self.blank) + len(self.eviction)

    def take(self) -> int:
        """Hold the cheapest free slab, to overwrite it."""
        slab = self.blank.pop() if self.blank else self.eviction.evict()
        self.holders[slab] = 1
        return slab

    def recycle(self) -> int:
        """The cheapest free slab, if there is one. It stays free, but is now the last to be reused."""
        eviction = self.eviction
        if not (self.blank or eviction.kept or eviction.ready):
            return NULL_SLAB
        slab = self.blank.pop() if self.blank else eviction.evict()
        eviction.kept[slab] = None
        return slab

    def share(self, slab: int) -> None:
        """Hold a slab for the rows it has."""
        if not self.holders[slab]:
            self.eviction.remove(slab)
        self.holders[slab] += 1

    def release(self, slab: int, cached: bool, kept: bool = False) -> None:
        self.holders[slab] -= 1
        if self.holders[slab]:
            return
        if cached:
            self.eviction.add(slab, kept)
        else:
            self.blank.append(slab)

    def write_off(self, slab: int) -> None:
        """A cached slab's rows are no longer wanted."""
        if not self.holders[slab]:
            self.eviction.remove(slab)
            self.blank.append(slab)
