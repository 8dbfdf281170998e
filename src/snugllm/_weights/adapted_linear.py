"""Linear layers with places for LoRA adapters, and the writing of an adapter into its place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm._config.lora import LoraLimits
from snugllm._config.model.spec import Activation
from snugllm._config.model.split import Cut, Share
from snugllm._ops.interface import LowRank
from snugllm._step import Adapter, Update
from snugllm._weights.allocator import WeightAllocator
from snugllm._weights.cutting import cut_plain
from snugllm._weights.linear import Linear
from snugllm._weights.matrices import reordered

_MOST_JOINED_RANKS = 128  # of all places together, since a joined product reads them all


class Rearrangement(NamedTuple):
    """What loading did to a weight, and so must do to its adapters."""

    row_order: Tensor | None = None
    column_order: Tensor | None = None
    gate_scale: float = 1.0  # of the first half of the rows


@dataclass(frozen=True, kw_only=True)
class AdaptedLinear(Linear):
    """Adds `x @ a.T @ b` to each row's product, with the factors of that row's own adapter.

    A decode step's time goes to launches. So where the weight is plain, the rows of `a` are `joined` below
    it, and the first of the two thin products costs no kernel. The second takes over the activation.
    """

    low_rank: LowRank
    joined: Tensor | None
    rearrangement: Rearrangement

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        return self.summed_over.sum(self._product(x) if adapters is None else self._adapted(x, adapters))

    def glu(self, x: Tensor, activation: Activation, adapters: Tensor | None = None) -> Tensor:
        return super().glu(x, activation) if adapters is None else self._adapted(x, adapters, activation)

    def gate(
        self, x: Tensor, activation: Activation, gated: Tensor, adapters: Tensor | None = None
    ) -> Tensor:
        if adapters is None:
            return super().gate(x, activation, gated)
        return self._adapted(x, adapters, activation, gated)

    def _adapted(
        self, x: Tensor, adapters: Tensor, activation: Activation | None = None, gated: Tensor | None = None
    ) -> Tensor:
        if self.joined is None:
            # Under PDL, this order is a little faster than the other.
            base, shrunk = self._product(x), self.ops.shrink(x, self.low_rank, adapters)
        else:
            both, outputs = self.ops.linear(x, self.joined), self.low_rank.b.shape[-1]
            shrunk, base = both[None, :, outputs:], both[:, :outputs]
        return self.ops.expand(base, shrunk, self.low_rank, adapters, activation, gated)

    def load(self, place: int, updates: Mapping[str, Update], cuts: Mapping[str, Cut]) -> None:
        a, b = self.low_rank.a[:, place].zero_(), self.low_rank.b[place].zero_()
        modules = [module for part in self.parts for module in part.modules]
        for module, own_a, own_b in zip(modules, a, b.split_with_sizes(self.low_rank.widths, 1), strict=True):
            if update := updates.get(module):
                new_a, new_b = self._factors(update, cuts.get(f"{module}.weight"), a.device)
                own_a[: len(new_a)], own_b[: len(new_a)] = new_a, new_b.T
        if self.rearrangement.gate_scale != 1:
            b[:, : b.shape[1] // 2] *= self.rearrangement.gate_scale
        # Other adapters' rows multiply these by zero, which an infinity would turn into NaN.
        b.nan_to_num_()

    def _factors(self, update: Update, cut: Cut | None, device: torch.device) -> tuple[Tensor, Tensor]:
        a, b = factors_of(update, device)
        if cut:
            a, b = (cut_plain(a, cut), b) if cut.side == "columns" else (a, cut_plain(b, cut))
        rows, columns, _ = self.rearrangement
        return a if columns is None else a.index_select(1, columns), b if rows is None else reordered(b, rows)


class AdapterPlaces:
    """One rank's room for adapters, which is spread over its layers."""

    def __init__(
        self, limits: LoraLimits, share: Share, allocator: WeightAllocator, dtype: torch.dtype
    ) -> None:
        self._limits, self._allocator, self._dtype = limits, allocator, dtype
        self._shapes, self._cuts = share.shapes, share.cuts
        self._layers: list[AdaptedLinear] = []

    def add_to(self, linear: Linear, rearrangement: Rearrangement) -> AdaptedLinear:
        """The layer must not have its lasting memory yet."""
        modules = [module for part in linear.parts for module in part.modules]
        widths = tuple(self._shapes[f"{module}.weight"][0] for module in modules)
        outputs, inputs = sum(widths), linear.parts[0].weight.shape[-1]
        places, rank = self._limits.places, self._limits.rank

        def zeros(*shape: int) -> Tensor:
            return self._allocator.on_device(modules[0], shape, self._dtype).zero_()

        joined, parts = None, linear.parts
        if isinstance(weight := parts[0].weight, Tensor) and self._can_join(linear):
            joined = zeros(outputs + len(modules) * places * rank, inputs)
            parts = [parts[0]._replace(weight=joined[:outputs].copy_(weight))]
        a = zeros(len(modules) * places * rank, inputs) if joined is None else joined[outputs:]
        low_rank = LowRank(a.view(-1, places, rank, inputs), zeros(places, rank, outputs), widths)
        self._layers.append(
            AdaptedLinear(
                linear.ops, parts, linear.summed_over, linear.in_host,
                low_rank=low_rank, joined=joined, rearrangement=rearrangement,
            )
        )  # fmt: skip
        return self._layers[-1]

    def load(self, place: int, adapter: Adapter) -> None:
        """In the order of the device's work, so steps in flight still see the place's last adapter."""
        for layer in self._layers:
            layer.load(place, adapter.updates, self._cuts)

    def _can_join(self, linear: Linear) -> bool:
        is_simple = len(linear.parts) == 1 and linear.parts[0].bias is None and not linear.in_host
        is_small = self._limits.places * self._limits.rank <= _MOST_JOINED_RANKS
        return is_simple and is_small and not linear.ops.copies_weights


def factors_of(update: Update, device: torch.device) -> tuple[Tensor, Tensor]:
    """Its a, and its b times its scale, in float32."""
    tensors = (torch.from_numpy(array).to(device, non_blocking=True) for array in (update.a, update.b))
    a, b = ((t.view(torch.bfloat16) if t.dtype is torch.int16 else t).float() for t in tensors)
    return a, b * update.scale
