"""What a runner hands to a model for one step."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from snugllm._ops.interface import AttentionLayer, Batch, LayerCache

# Is shown a layer's index, the layer, and the raw queries, keys and values that it is about to attend with.
Observer = Callable[[int, AttentionLayer, Tensor, tuple[Tensor, Tensor] | None], None]


@dataclass(frozen=True)
class Narrowing:
    """The few rows that need logits. Once the last layer has written its cache, only they go on."""

    rows: Tensor  # indices into the whole batch; may be empty
    batch: Batch  # those rows alone, all of them decode rows


@dataclass(frozen=True)
class ForwardPass:
    """A model maps this to final hidden states: one for each row, or for each narrowed row."""

    token_ids: Tensor  # int32 [rows]
    batch: Batch
    caches: tuple[LayerCache, ...]  # by layer; a KV-shared layer gets its source's
    narrowing: Narrowing | None = None
    # Of images and sounds: a first row, and what replaces the embeddings from there on.
    features: tuple[tuple[int, Tensor], ...] = ()
    observer: Observer | None = None
