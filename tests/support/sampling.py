import numpy as np
import torch

from snugllm._runner.masks import DeviceMasks
from snugllm._runner.sampling.logprobs import LogprobsReport
from snugllm._runner.sampling.sampler import Sampler


class LoneSampler(Sampler):
    """With what a runner does around it."""

    def __init__(self, slots, vocab_size, cap, device, ops, most_drafts=0):
        self._slots, self._loader = slots, DeviceMasks(slots * (1 + most_drafts), vocab_size, device)
        super().__init__(slots, vocab_size, cap, self._loader.table, ops)

    def step(self, logits, slots, positions, masks=None, drafts=None):
        """Each slot's tokens from its position on, which all count as generated, and any logprobs."""
        width, top = len(logits) // len(slots), self.most_logprobs(slots)
        fed = np.zeros((2, self._slots, width), np.int32)
        fed[0, slots, 1:] = 0 if drafts is None else drafts
        fed[1, slots] = positions[:, None] - 1 + np.arange(width)
        slots = torch.tensor(slots, dtype=torch.int64, device=logits.device)
        self._loader.load(masks)
        token_ids = self.sample(logits, slots, *torch.tensor(fed, device=logits.device)).view(-1, width)
        self.record(slots, token_ids)
        tables = [table.cpu() for table in self.score(logits, slots, token_ids, top)] if top >= 0 else None
        return token_ids.flatten().tolist(), tables and LogprobsReport(tables, len(logits), top).collect()
