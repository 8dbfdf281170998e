"""Chooses a replica for each prompt: a conversation returns to the one that holds it, unless that is busy.

The server does not ask what each cache holds. It remembers where it sent each block of tokens.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_BLOCK_TOKENS = 16
_REMEMBERED_BLOCKS = 2**19
_REWRITTEN_TOKENS = 8  # a chat template changes the end of a prompt when it appends the next turn
_TOLERATED_LEAD = 4  # sequences by which a replica may be busier than the idlest, plus half of that one's


class Load(NamedTuple):
    open: int  # sequences that it has not finished
    waiting: int  # those of them that it has no room for


class Affinity:
    def __init__(self) -> None:
        self._sent_to: OrderedDict[int, int] = OrderedDict()  # by a block's hash, the least recent first
        self._prompt_ends: set[int] = set()  # the hashes among those at which a prompt ended
        self._last = -1

    def choose(self, tokens: Sequence[int], salt: object, loads: Mapping[int, Load]) -> int:
        """`loads` has the live replicas, by their index."""
        blocks = _block_hashes(tokens, salt)
        # Equally idle replicas take turns.
        choice = min(loads, key=lambda index: (loads[index].open, index <= self._last, index))
        known = [block for block in blocks if self._sent_to.get(block) in loads]
        # What merely shares a system prompt must not follow it, or one replica would get every conversation.
        continued = next((block for block in reversed(known) if block in self._prompt_ends), None)
        if continued is not None and not _is_overloaded(loads[self._sent_to[continued]], loads[choice]):
            choice = self._sent_to[continued]
        elif 2 * len(known) > len(blocks) and loads[self._sent_to[known[-1]]].open == loads[choice].open:
            choice = self._sent_to[known[-1]]
        else:
            self._last = choice
        self._remember(blocks, choice)
        return choice

    def _remember(self, blocks: list[int], replica: int) -> None:
        for block in blocks:
            self._sent_to[block] = replica
            self._sent_to.move_to_end(block)
        self._prompt_ends.update(blocks[-1:])
        while len(self._sent_to) > _REMEMBERED_BLOCKS:
            self._prompt_ends.discard(self._sent_to.popitem(last=False)[0])


def _is_overloaded(own: Load, idlest: Load) -> bool:
    lead = own.open - idlest.open
    return lead > _TOLERATED_LEAD + idlest.open // 2 or (lead > 1 and own.waiting > 0 and not idlest.waiting)


def _block_hashes(tokens: Sequence[int], salt: object) -> list[int]:
    """Each takes in the one before. A collision would only cost a miss, so Python's own hash will do."""
    hashes, last = [], hash(salt)
    for end in range(_BLOCK_TOKENS, len(tokens) - _REWRITTEN_TOKENS + 1, _BLOCK_TOKENS):
        hashes.append(last := hash((last, *tokens[end - _BLOCK_TOKENS : end])))
    return hashes
