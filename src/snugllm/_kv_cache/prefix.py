"""Finds the slabs that already hold the start of a prompt.

Tokens are hashed in blocks, each hash taking in the one before, so a block's hash names the whole prefix
that ends with it. A block divides every group's slab, and a slab is listed under each block that it holds.
"""

from array import array
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from hashlib import sha256
from math import gcd

from snugllm._kv_cache.layout import NULL_SLAB, CacheLayout
from snugllm._kv_cache.slabs import SlabPool
from snugllm._step import Adapter, Media


class HashChain:
    """A request's tokens and the hashes of their whole blocks. Different salts or adapters share no hash.

    All images have the same placeholder tokens, so the block in which one starts also takes in its digest.
    """

    def __init__(
        self,
        tokens: "array[int]",
        block_size: int,
        salt: str | None = None,
        media: Sequence[Media] = (),
        adapter: Adapter | None = None,
    ) -> None:
        self.tokens = tokens
        self._block_size = block_size
        self._digests: dict[int, bytes] = {}  # by the block's first position
        for item in media:
            start = item.start - item.start % block_size
            self._digests[start] = self._digests.get(start, b"") + b"%d:" % item.start + item.digest
        self._hashes: list[bytes] = []
        self._last = sha256(b"" if salt is None else b"salt" + salt.encode(errors="surrogatepass")).digest()
        if adapter:
            self._last = sha256(b"adapter" + adapter.digest + self._last).digest()

    def __getitem__(self, index: int) -> bytes:
        while len(self._hashes) <= index:
            start = len(self._hashes) * self._block_size
            tokens = self.tokens[start : start + self._block_size].tobytes()
            self._last = sha256(self._last + tokens + self._digests.get(start, b"")).digest()
            self._hashes.append(self._last)
        return self._hashes[index]


@dataclass(frozen=True)
class Hit:
    """The cached start of a request. Its slabs are not held yet, so it lasts only until the pool changes."""

    length: int = 0
    slabs: Sequence[Sequence[int]] = ()  # by group, from its window's first column; the last may be part full
    global_length: int = 0  # how far the global groups matched, which may be further

    @property
    def in_host(self) -> bool:
        """Whether some of its slabs are the host tier's, which are negative."""
        return any(slab < 0 for slabs in self.slabs for slab in slabs)


@dataclass(slots=True)
class Listing:
    """The blocks under which a slab is found."""

    group: int
    hashes: tuple[bytes, ...] = ()
    kept: bool = False


class PrefixIndex:
    """Maps a group and a block's hash to the slab that most recently got those rows.

    What it lacks is looked up in the `host` tier's index, and what it forgets is forgotten there too.
    """

    def __init__(self, layout: CacheLayout, pool: SlabPool, host: "PrefixIndex | None" = None) -> None:
        self.block_size = gcd(*(group.slab_tokens for group in layout.groups))
        self._groups = layout.groups
        self._pool = pool
        self._slabs: list[dict[bytes, int]] = [{} for _ in layout.groups]
        self._listings: dict[int, Listing] = {}
        self._host = host

    def slab_of(self, group: int, block_hash: bytes) -> int:
        """The null slab where there is none."""
        slab = self._slabs[group].get(block_hash, NULL_SLAB)
        return -self._host.slab_of(group, block_hash) if self._host and slab == NULL_SLAB else slab

    def listing(self, slab: int) -> Listing | None:
        return self._listings.get(slab)

    def without_host(self) -> "PrefixIndex":
        """A view that finds only this pool's slabs."""
        view = copy(self)
        view._host = None
        return view

    def find(self, chain: HashChain, limit: int) -> Hit:
        """The longest prefix, up to `limit`, for which every group has the rows that the next token reads."""
        length = limit - limit % self.block_size
        unwindowed = [g for g, group in enumerate(self._groups) if group.window is None]
        windowed = [g for g, group in enumerate(self._groups) if group.window is not None]
        for g in unwindowed:
            length = self._longest(g, chain, length)
        global_length = length if unwindowed else 0
        # Stepping back for one window moves the others, so repeat until all agree.
        while (agreed := min((self._longest(g, chain, length) for g in windowed), default=length)) < length:
            length = agreed
        slabs = [
            [
                self._lookup(g, chain, column)[0]
                for column in range(group.first_column(length), group.slabs_for(length))
            ]
            for g, group in enumerate(self._groups)
        ]
        return Hit(length, slabs, global_length)

    def publish(self, group: int, block_hash: bytes, slab: int) -> None:
        """List a slab under a hash. It replaces any older slab there, which is usually nearer to reuse."""
        listing = self._listings.get(slab) or self._listings.setdefault(slab, Listing(group))
        older = self._slabs[group].get(block_hash)
        if older == slab:
            return
        if older is not None:
            listing.kept |= self._listings[older].kept
            self._unlist(older, block_hash)
        self._slabs[group][block_hash] = slab
        listing.hashes += (block_hash,)

    def adopt(self, other: Listing) -> int:
        """A slab to overwrite with another pool's rows, listed as they are there, and kept.

        If this pool has those rows already, they become the last to be reused, and this is the null slab.
        So it is if no slab is free. A step may save hundreds of slabs, so the usual case is short.
        """
        slabs, pool = self._slabs[other.group], self._pool
        if not slabs.keys().isdisjoint(other.hashes):
            older = {each: slabs[each] for each in other.hashes if each in slabs}
            if len(older) == len(other.hashes):
                for slab in set(older.values()):
                    pool.share(slab)
                    self.release(slab, keep=True)
                return NULL_SLAB
            for block_hash, slab in older.items():
                self._unlist(slab, block_hash)
        if (slab := pool.recycle()) != NULL_SLAB:
            listing = self._listings[slab] = self._forget_slab(slab) or Listing(other.group)
            listing.group, listing.hashes, listing.kept = other.group, other.hashes, True
            for block_hash in other.hashes:
                slabs[block_hash] = slab
        return slab

    def release(self, slab: int, keep: bool) -> None:
        """Let go of a slab. Once any holder has asked to keep it, it stays among the last to be reused."""
        listing = self._listings.get(slab)
        if listing is None:
            self._pool.release(slab, cached=False)
        else:
            listing.kept |= keep
            self._pool.release(slab, cached=True, kept=listing.kept)

    def take(self) -> tuple[int, Listing | None]:
        """Hold a slab to overwrite, and say what it had. This is the one place where rows are evicted."""
        slab = self._pool.take()
        return slab, self._forget_slab(slab)

    def forget_chain(self, chain: HashChain) -> None:
        """Drop every prefix of these tokens, whichever request wrote its rows."""
        for index in range(len(chain.tokens) // self.block_size):
            for slabs in self._slabs:
                if (slab := slabs.get(chain[index])) is not None:
                    self._unlist(slab, chain[index])
        if self._host:
            self._host.forget_chain(chain)

    def clear(self) -> None:
        for slab in list(self._listings):
            self._forget_slab(slab)
            self._pool.write_off(slab)
        if self._host:
            self._host.clear()

    def _forget_slab(self, slab: int) -> Listing | None:
        if listing := self._listings.pop(slab, None):
            for block_hash in listing.hashes:
                del self._slabs[listing.group][block_hash]
        return listing

    def _unlist(self, slab: int, block_hash: bytes) -> None:
        listing = self._listings[slab]
        del self._slabs[listing.group][block_hash]
        listing.hashes = tuple(each for each in listing.hashes if each != block_hash)
        if not listing.hashes:
            del self._listings[slab]
            self._pool.write_off(slab)

    def _longest(self, g: int, chain: HashChain, length: int) -> int:
        """Walk back through the columns that `length` needs, and cut it short at each gap."""
        group = self._groups[g]
        column = group.slabs_for(length) - 1
        while column >= group.first_column(length):
            _, reach = self._lookup(g, chain, column)
            if reach < (column + 1) * group.slab_tokens:
                length = min(length, reach)
            column -= 1
        return length

    def _lookup(self, g: int, chain: HashChain, column: int) -> tuple[int, int]:
        """The slab that matches furthest into a column, and the position that it matches up to."""
        start = column * self._groups[g].slab_tokens
        end = min(start + self._groups[g].slab_tokens, len(chain.tokens))
        for index in reversed(range(start // self.block_size, end // self.block_size)):
            if (slab := self.slab_of(g, chain[index])) != NULL_SLAB:
                return slab, (index + 1) * self.block_size
        return NULL_SLAB, start
