import torch

from snugllm._runner.sampling.rows import SampleRows


def sample_at(sampler, logits, slots, positions, masks=None):
    """A step with no drafts: pick each slot's token at its position, and count it as generated."""
    before = torch.tensor(positions, device=logits.device)[:, None] - 1
    token_ids, report = sampler.sample(logits, SampleRows.of(slots, positions, before * 0, before), masks)
    sampler.record(slots, token_ids[:, None])
    return token_ids, report
