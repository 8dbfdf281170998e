"""Builds the model that a spec describes."""

from collections.abc import Callable
from pathlib import Path

import torch

from snugllm._config.lora import LoraLimits
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import Share
from snugllm._config.offload import NO_OFFLOAD, Offload
from snugllm._models.blocks import Model
from snugllm._models.gemma3n import Gemma3n
from snugllm._models.gemma4 import Gemma4
from snugllm._models.gemma4_drafter import Gemma4Drafter
from snugllm._models.llama import Llama
from snugllm._ops.interface import Ops
from snugllm._ops.ranks import ALONE, Ranks
from snugllm._weights.adapted_linear import AdapterPlaces
from snugllm._weights.allocator import WeightAllocator
from snugllm._weights.dummy import DummyWeights
from snugllm._weights.loader import Weights
from snugllm._weights.sources import open_checkpoint

__all__ = ["Model", "load_drafter_model", "load_model"]

_FAMILIES: dict[str, Callable[[ModelSpec, Weights], Model]] = {"gemma4": Gemma4, "gemma3n": Gemma3n}


def load_model(
    spec: ModelSpec,
    weights: Path | None,
    ops: Ops,
    device: torch.device | str,
    dtype: torch.dtype,
    seed: int,
    streamed: bool = False,
    ranks: Ranks = ALONE,
    offload: Offload = NO_OFFLOAD,
    lora: LoraLimits | None = None,
) -> Model:
    """Load this rank's share of a checkpoint or, with none, draw dummy weights from the seed."""
    device = torch.device(device)
    share = Share(spec, ranks.count, ranks.index)
    source = (
        open_checkpoint(weights, spec, streamed, share.cuts) if weights else DummyWeights(spec, device, seed)
    )
    allocator = WeightAllocator(share, offload, device, dtype, lora)
    adapters = AdapterPlaces(lora, share, allocator, dtype) if lora else None
    loader = Weights(source, share.shapes, device, dtype, ops, ranks, share.cuts, allocator, adapters)
    model = _FAMILIES.get(spec.family, Llama)(share.spec, loader)
    if loader.experts_in_host:  # last, so that loading can use the memory of their slots
        ops.cache_experts(loader.experts_in_host, offload.expert_slots, spec.last_writer)
    return model


def load_drafter_model(
    spec: ModelSpec,
    weights: Path | None,
    target: Model,
    device: torch.device,
    dtype: torch.dtype,
    ranks: Ranks,
) -> Gemma4Drafter:
    assert isinstance(target, Gemma4)
    share = Share(spec, ranks.count, ranks.index)
    source = (
        open_checkpoint(weights, spec, cuts=share.cuts) if weights else DummyWeights(spec, device, seed=0)
    )
    return Gemma4Drafter(
        share.spec, Weights(source, share.shapes, device, dtype, target.ops, ranks, share.cuts), target
    )
