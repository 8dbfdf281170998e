"""What the engine, its ranks and the other hosts tell each other. Tensors go through torch.distributed.

To a rank:        Place once. Then Load, and any number of Submit, TokenMasks and Collect.
From any rank:    Publish while they meet, which the engine sends to all as Published.
From rank 0:      an Answer to each Load and Collect.
Between hosts:    Challenge, Hello and Welcome, and then all that the ranks are told after Load.
Failed may come from any side, at any time.
"""

from dataclasses import dataclass

from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Step, StepResult, TokenMasks
from snugllm._wire import Failed, Wire


@dataclass(frozen=True)
class Place:
    """Who a rank is."""

    rank: int
    ranks: int
    gpu: int | None
    backend: str  # "nccl" or "gloo"
    log_level: int


@dataclass(frozen=True)
class Publish:
    """An entry for the board, on its way up to the engine."""

    key: str
    value: bytes


@dataclass(frozen=True)
class Published:
    """The same, on its way down to every rank."""

    key: str
    value: bytes


@dataclass(frozen=True)
class Load:
    number: int
    setup: RunnerSetup


@dataclass(frozen=True)
class Submit:
    number: int
    step: Step


@dataclass(frozen=True)
class Collect:
    """Wait for a step that was submitted."""

    number: int
    only_drafts: bool = False  # which then come as the result's tokens


@dataclass(frozen=True)
class Answer:
    number: int
    value: int | StepResult  # to a Load, the number of slabs


@dataclass(frozen=True)
class Challenge:
    nonce: bytes


@dataclass(frozen=True)
class Hello:
    node_rank: int
    settings: dict[str, str]  # a digest of each, by its name
    proof: bytes  # of the API key, for the Challenge's nonce
    nonce: bytes


@dataclass(frozen=True)
class Welcome:
    proof: bytes  # of the same key, for the Hello's nonce


# Those of the handshake come first, so that hosts of different versions can still tell each other so.
_Handshake = Failed | Challenge | Hello | Welcome
Message = _Handshake | Place | Publish | Published | Load | Submit | TokenMasks | Collect | Answer
WIRE = Wire(Message)
