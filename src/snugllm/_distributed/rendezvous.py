"""Joins a rank to the others, through torch.distributed."""

from datetime import timedelta

import torch
from torch import distributed

from snugllm._distributed.board import Board
from snugllm._distributed.rank_messages import Place

_PATIENCE = timedelta(minutes=30)  # for a rank that is alive but late, as one with a slow disk is at load


class BoardStore(distributed.Store):  # type: ignore[name-defined, misc]
    """As much of torch's store as gloo and NCCL use."""

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board = board

    def set(self, key: str, value: bytes | str) -> None:
        self._board.publish(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._board.read([key], _PATIENCE.total_seconds())[0]

    def check(self, keys: list[str]) -> bool:
        return self._board.has(keys)

    def wait(self, keys: list[str], timeout: timedelta = _PATIENCE) -> None:
        self._board.read(keys, timeout.total_seconds())


def join_ranks(place: Place, store: BoardStore) -> None:
    if place.gpu is not None:
        torch.cuda.set_device(place.gpu)
    distributed.init_process_group(
        place.backend,
        store=store,
        rank=place.rank,
        world_size=place.ranks,
        timeout=_PATIENCE,
        device_id=torch.device(f"cuda:{place.gpu}") if place.backend == "nccl" else None,
    )
    # NCCL's ports want a random number from the store, but gloo's take the first caller for a rank. The rank
    # whose link a stranger took never gets through this exchange, and so no rank goes on to a prompt.
    if place.backend == "gloo":
        distributed.all_to_all_single(torch.empty(place.ranks), torch.zeros(place.ranks))
    store.set(f"joined/{place.rank}", b"")
    store.wait([f"joined/{rank}" for rank in range(place.ranks)])
