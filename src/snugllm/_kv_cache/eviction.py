"""The policy that says which cached slab is overwritten next."""

from collections import OrderedDict
from dataclasses import dataclass, field


@dataclass
class LruEviction:
    """Holds the cached slabs that no request holds. Shed ones go first, and of each kind the oldest.

    A *shed* slab has rows that a window slid past, which only a lucky prompt can use. A *kept* one has global
    rows, or the window behind a place where a later prompt is likely to resume. The oldest kept slabs become
    *saved* as the host tier copies them.
    """

    shed: OrderedDict[int, None] = field(default_factory=OrderedDict)
    saved: OrderedDict[int, None] = field(default_factory=OrderedDict)
    kept: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def __len__(self) -> int:
        return len(self.shed) + len(self.saved) + len(self.kept)

    @property
    def spare(self) -> int:
        """How many can be evicted at no real loss."""
        return len(self.shed)

    @property
    def ready(self) -> int:
        """How many go before the first kept one that is not saved."""
        return len(self.shed) + len(self.saved)

    def add(self, slab: int, kept: bool) -> None:
        (self.kept if kept else self.shed)[slab] = None

    def remove(self, slab: int) -> None:
        del (self.shed if slab in self.shed else self.saved if slab in self.saved else self.kept)[slab]

    def evict(self) -> int:
        return (self.shed or self.saved or self.kept).popitem(last=False)[0]

    def save_next(self) -> int:
        """The first unsaved slab to be evicted, which counts as saved from now on."""
        slab = self.kept.popitem(last=False)[0]
        self.saved[slab] = None
        return slab
