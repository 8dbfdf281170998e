"""What crosses between the scheduler and a runner: a Step goes in, a StepResult comes out.

A running request has a *slot*: its row in the runner's slab tables and sampling state. Both live on the
device and a Step carries only their changes, so its size does not grow with the context.

A step may check k *drafts* for each request, which then advances by 1 to 1 + k tokens. The next step is
planned before the host knows by how many. So the true lengths live on the device, and the host has bounds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
MediaKind = Literal["image", "audio"]
TowerInputs = tuple[NDArray[Any], NDArray[Any]]  # patches and their places, or frames and their mask

NO_ADAPTER = -1  # the place of the base model, among the runner's places for adapters
# Stands for the token that this slot sampled last, and its position. Neither may have reached the host yet.
LAST_SAMPLED = -1
# In a result, in place of a token:
BAD_LOGITS = -2  # the logits were not finite
REJECTED = -3  # the draft in this row was wrong, or one before it
NO_DRAFT = -4  # the drafter had no guess for this row


@dataclass(frozen=True)
class Sampling:
    """How to pick one sequence's tokens, with every default filled in."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0  # 64 bits. A draw depends only on the seed and the position, never on the batch
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # minus infinity bans a token
    stop_token_ids: frozenset[int] = frozenset()  # includes the end-of-sequence ids, unless they are ignored
    min_tokens: int = 0  # until this many are generated, no stop token is sampled
    logprobs: int | None = None  # how many top alternatives to report
    prompt_logprobs: int | None = None

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty


@dataclass(frozen=True, eq=False)
class Media:
    """An image or a sound, whose features stand in for the embeddings of positions [start, end)."""

    kind: MediaKind
    start: int
    end: int
    digest: bytes  # of the inputs
    inputs: TowerInputs = field(repr=False)

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True, eq=False)
class Update:
    """What an adapter adds to one module's weight: `scale * b @ a`. An int16 array holds bfloat16."""

    a: NDArray[Any]  # [rank, inputs]
    b: NDArray[Any]  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter that has been checked against the model. Its files are not needed again."""

    digest: bytes  # of its name and its weights
    updates: dict[str, Update] = field(default_factory=dict, repr=False)  # by module


@dataclass(frozen=True)
class Arrival:
    """A request takes a slot, for the first time or after preemption."""

    slot: int
    sampling: Sampling
    token_ids: Ints  # the prompt and whatever was generated before
    prompt_length: int
    adapter_place: int = NO_ADAPTER


@dataclass(frozen=True)
class PromptScoring:
    """Asks for the logprob of `targets[i]` after the i-th token of one of the step's chunks."""

    chunk: int
    targets: Ints  # no longer than the chunk
    top: int


@dataclass(frozen=True)
class HostCopies:
    """Copies between the pool and the host tier. They run in order, once all earlier steps have."""

    rows: Ints  # of (source, target). The host's slabs are numbered from -1 down
    # The step waits for all copies so far, earlier steps' included, except this many of the last.
    unawaited: int


@dataclass(frozen=True)
class Step:
    """One forward pass. Chunk i runs positions [starts[i], starts[i] + counts[i]) of slots[i].

    Chunks come in order of rising count. Arrivals, host copies, slab copies and table updates come first.
    """

    slots: Ints
    starts: Ints  # a lower bound, where the chunk is LAST_SAMPLED
    counts: Ints
    samples: NDArray[np.bool_]  # whether a token is sampled after the chunk
    token_ids: Ints  # all chunks end to end. Only a chunk of one may be LAST_SAMPLED
    # Rows of (group, slot, column, slab), no cell twice. A position's column is position // slab_tokens.
    table_updates: Ints = field(default_factory=lambda: np.zeros((0, 4), np.int32))
    # Rows of (source, target). All sources are read before any target is written.
    slab_copies: Ints = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    host_copies: HostCopies | None = None  # where there is a host tier
    drafts: int = 0  # how many the runner guesses and checks after each chunk. Then all are LAST_SAMPLED
    arrivals: tuple[Arrival, ...] = ()
    adapter_loads: tuple[tuple[int, Adapter], ...] = ()  # each with the place that it takes over
    scorings: tuple[PromptScoring, ...] = ()
    # A grammar's mask follows from the token before, so sampling must wait until the runner is given them.
    awaits_masks: bool = False
    media: tuple[tuple[int, Media], ...] = ()  # each with the chunk that holds some of it, in their order


@dataclass(frozen=True)
class TokenMasks:
    """The only tokens that some of a step's samples may be."""

    rows: Ints  # cells of the result's `token_ids`, counted row by row
    # A row for each of those. Token t is allowed if bit t % 8 of byte t // 8 is set. The width follows from
    # the tokenizer, so a model may have more logits, which are forbidden, or fewer.
    bits: NDArray[np.uint8]
    # Rows of (row of `bits`, end token, closer). The closer gets the banned end's logit. In order.
    eos_redirects: Ints


@dataclass(slots=True)
class Logprobs:
    """A row per position. Column 0 is the sampled (or prompt) token; the best alternatives follow."""

    token_ids: Ints
    values: NDArray[np.float32]
    ranks: Ints  # of column 0, counted from 1


@dataclass(frozen=True)
class StepResult:
    """What a Step produced."""

    token_ids: Ints  # [chunks that sample, 1 + drafts]: a chunk's new tokens, then REJECTED or NO_DRAFT
    logprobs: Logprobs | None = None  # a row for each of those cells, as wide as the widest request asks
    scorings: tuple[Logprobs, ...] = ()  # one for each of the step's scorings
    loading: bool = False  # slabs were still on their way from the host when the step ended
