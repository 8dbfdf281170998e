import numpy as np
import pytest
import torch
from support.kernel_rig import DEVICE

from snugllm._ops.reference import ReferenceOps
from snugllm._runner.sampling.rows import SampleRows
from snugllm._runner.sampling.sampler import Sampler
from snugllm._step import BAD_LOGITS, Arrival, Sampling, TokenMasks

VOCAB = 262_144 if DEVICE == "cuda" else 9_001  # more than one tile of blocks
REQUESTS = [
    Sampling(temperature=1, seed=1),
    Sampling(temperature=0.8, top_p=0.3, seed=2, logprobs=3),
    Sampling(temperature=2, top_k=100, top_p=0.7, seed=-3),
    Sampling(temperature=3, top_k=5000, min_p=0.05, seed=4, logit_bias={9: 3.0, 10: -np.inf}),
    Sampling(frequency_penalty=4, presence_penalty=1, repetition_penalty=2, logprobs=0),
    Sampling(min_tokens=1, stop_token_ids=frozenset({0, 1, 2})),
    Sampling(),  # whose rows are masked
    Sampling(temperature=1, top_p=0.9),  # whose logits are damaged
]


@pytest.mark.parametrize(("dtype", "cap"), [(torch.bfloat16, 30.0), (torch.float16, None)])
def test_samples_and_logprobs_are_the_references(ops, dtype, cap):
    count, width, generator = len(REQUESTS), 2, torch.Generator().manual_seed(0)
    logits = torch.randn(count * width, VOCAB, generator=generator) * 2
    logits[:, :4] = torch.tensor([14, 13.5, 13, 12.5])
    logits[-2, 77], logits[-1, VOCAB - 1] = torch.nan, torch.inf
    bits = np.zeros((2, -(-VOCAB // 8)), np.uint8)
    bits[0, 5:], bits[1, -1] = 0xA5, 1
    masks = TokenMasks(np.array([12, 13], np.int32), bits, np.array([[0, 1, 42], [0, 7, 42]], np.int32))
    slots = np.arange(count, dtype=np.int32)
    fed = torch.tensor([[[0, 2]] * count, [[2, 3]] * count], dtype=torch.int32, device=DEVICE)

    def sampled(ops):
        sampler = Sampler(count, VOCAB, cap, torch.device(DEVICE), ops)
        for slot, sampling in enumerate(REQUESTS):
            sampler.admit(Arrival(slot, sampling, np.array([1, 5, 0], np.int32), 2 + (slot == 5)))
        token_ids, report = sampler.sample(
            logits.to(DEVICE, dtype), SampleRows.of(slots, slots * 0, *fed), masks
        )
        return token_ids.tolist(), report.collect()

    (found, logprobs), (expected, expected_logprobs) = sampled(ops), sampled(ReferenceOps())
    assert found == expected
    assert found[8:] == [2, 3, 3, 0, 42, (VOCAB - 1) // 8 * 8, BAD_LOGITS, BAD_LOGITS]
    assert np.array_equal(logprobs.ranks, expected_logprobs.ranks)
    np.testing.assert_allclose(logprobs.values, expected_logprobs.values, atol=2e-5)
