"""Makes the drafter that a setup asks for."""

import torch

from snugllm._models.load import Model, load_drafter_model
from snugllm._ops.ranks import Ranks
from snugllm._runner.drafters.mtp import MtpDrafter
from snugllm._runner.drafters.ngram import NgramDrafter
from snugllm._runner.drafters.protocol import Drafter
from snugllm._runner.protocol import RunnerSetup


def load_drafter(setup: RunnerSetup, target: Model, ranks: Ranks) -> Drafter | None:
    if setup.speculation is None:
        return None
    if setup.speculation.drafter is None:
        return NgramDrafter(setup)
    where = torch.device(setup.device), getattr(torch, setup.dtype)
    model = load_drafter_model(setup.speculation.drafter, setup.drafter_weights, target, *where, ranks)
    return MtpDrafter(model, ranks, setup)
