"""What the ranks of one model exchange. All must make the same calls, in the same order."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.nn import functional


class Ranks:
    """A rank that is alone, and has nothing to exchange."""

    count, index = 1, 0

    def sum(self, x: Tensor) -> Tensor:
        """The sum of every rank's x, which may be overwritten."""
        return x

    def join(self, x: Tensor, each: int, total: int) -> Tensor:
        """Every rank's columns side by side. All but the last have `each` of the `total`."""
        return x

    def first(self, x: Tensor) -> Tensor:
        """The first rank's x."""
        return x

    def least(self, number: int) -> int:
        return number


ALONE = Ranks()


class DistributedRanks(Ranks):
    """The ranks of torch.distributed's default group. With NCCL, only `least` waits for the device."""

    def __init__(self) -> None:
        self.count, self.index = distributed.get_world_size(), distributed.get_rank()
        self._device = "cuda" if distributed.get_backend() == "nccl" else "cpu"

    def sum(self, x: Tensor) -> Tensor:
        return self._exchanged(x, distributed.all_reduce)

    def join(self, x: Tensor, each: int, total: int) -> Tensor:
        own = x if x.shape[1] == each else functional.pad(x, (0, each - x.shape[1]))
        with torch.inference_mode(False):  # gloo fills these from a thread of its own
            parts = [torch.empty(own.shape, dtype=x.dtype, device=self._device) for _ in range(self.count)]
        distributed.all_gather(parts, own.to(self._device).contiguous())
        parts[-1] = parts[-1][:, : total - each * (self.count - 1)]
        return torch.cat(parts, dim=1).to(x.device)

    def first(self, x: Tensor) -> Tensor:
        return self._exchanged(x, lambda tensor: distributed.broadcast(tensor, src=0))

    def least(self, number: int) -> int:
        least = torch.tensor([number], device=self._device)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return int(least)

    def _exchanged(self, x: Tensor, in_place: Callable[[Tensor], object]) -> Tensor:
        """Over gloo, a GPU's tensors pass through the host."""
        own = x.to(self._device).contiguous()
        in_place(own)
        return own.to(x.device)
