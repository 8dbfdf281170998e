"""Reference counts, and the order in which unheld slabs are reused."""

from collections import OrderedDict
from enum import Enum, auto

from snugllm._kv_cache.layout import NULL_SLAB


class Worth(Enum):
    """What is lost when an unheld slab is reused. The cheapest go first."""

    BLANK = auto()  # nothing
    SHED = auto()  # rows that a window slid past, which only a lucky prompt can use
    KEPT = auto()  # global rows, or the window behind a place where a later prompt is likely to resume


class SlabPool:
    """Every slab but the null slab is either held by some tables, or queued under one `Worth`."""

    def __init__(self, slabs: int) -> None:
        self.size = slabs - 1
        self.holders = [0] * slabs
        self.blank = list(range(slabs - 1, NULL_SLAB, -1))
        # Least recently used first.
        self.shed: OrderedDict[int, None] = OrderedDict()
        self.kept: OrderedDict[int, None] = OrderedDict()

    @property
    def spare(self) -> int:
        """Slabs that can be taken at no real loss."""
        return len(self.blank) + len(self.shed)

    @property
    def free(self) -> int:
        return self.spare + len(self.kept)

    def take(self) -> int:
        """Hold the cheapest free slab, to overwrite it."""
        slab = self.blank.pop() if self.blank else (self.shed or self.kept).popitem(last=False)[0]
        self.holders[slab] = 1
        return slab

    def share(self, slab: int) -> None:
        """Hold a slab for the rows it has."""
        if not self.holders[slab]:
            self._dequeue(slab)
        self.holders[slab] += 1

    def release(self, slab: int, worth: Worth) -> None:
        self.holders[slab] -= 1
        if self.holders[slab]:
            return
        if worth is Worth.BLANK:
            self.blank.append(slab)
        else:
            (self.kept if worth is Worth.KEPT else self.shed)[slab] = None

    def write_off(self, slab: int) -> None:
        """A cached slab's rows are no longer wanted."""
        if not self.holders[slab]:
            self._dequeue(slab)
            self.blank.append(slab)

    def _dequeue(self, slab: int) -> None:
        del (self.shed if slab in self.shed else self.kept)[slab]
