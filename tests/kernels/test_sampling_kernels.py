import numpy as np
import pytest
import torch
from support.kernel_rig import DEVICE
from support.sampling import LoneSampler

from snugllm._ops.reference import ReferenceOps
from snugllm._step import BAD_LOGITS, Arrival, Sampling, TokenMasks

VOCAB = 262_144 if DEVICE == "cuda" else 9_001  # more than one tile of blocks
REQUESTS = [
    Sampling(temperature=1, seed=1),
    Sampling(temperature=0.8, top_p=0.3, seed=2, logprobs=3),
    Sampling(temperature=2, top_k=100, top_p=0.7, seed=-3),
    Sampling(temperature=3, top_k=5000, min_p=0.05, seed=4, logit_bias={10: -np.inf, 9: 3.0, 7000: 9.0}),
    Sampling(frequency_penalty=4, presence_penalty=1, repetition_penalty=2, logprobs=0),
    Sampling(min_tokens=1, stop_token_ids=frozenset({0, 1, 2})),
    Sampling(),  # whose rows are masked
    Sampling(temperature=1, top_p=0.9),  # whose logits are damaged
    Sampling(temperature=9, top_k=9, top_p=0.9, presence_penalty=1, seed=5),  # masked too
    Sampling(temperature=9, top_p=0.9, seed=6),  # so flat that a draw stands before all is weighed
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "cap"), [(torch.bfloat16, 30.0), (torch.float16, None)])
def test_samples_tallies_and_logprobs_are_the_references(ops, dtype, cap):
    count, width, generator = len(REQUESTS), 2, torch.Generator().manual_seed(0)
    logits = torch.randn(count * width, VOCAB, generator=generator) * 2
    logits[:, :4] = torch.tensor([14, 13.5, 13, 12.5])
    logits[14, 77], logits[15, VOCAB - 1] = torch.nan, torch.inf
    bits = np.zeros((2, -(-VOCAB // 8)), np.uint8)
    bits[0, 5:], bits[1, -1] = 0xA5, 1
    redirects = np.array([[place, end, 42] for place in (0, 2) for end in (1, 7)], np.int32)
    masks = TokenMasks(np.array([12, 13, 16, 17], np.int32), np.tile(bits, (2, 1)), redirects)
    slots = np.arange(count, dtype=np.int32)

    def sampled(ops):
        sampler = LoneSampler(count, VOCAB, cap, torch.device(DEVICE), ops, most_drafts=1)
        for slot, sampling in enumerate(REQUESTS):
            sampler.admit(Arrival(slot, sampling, np.array([1, 5, 0], np.int32), 2 + (slot == 5)))
        token_ids, logprobs = sampler.step(logits.to(DEVICE, dtype), slots, slots * 0 + 3, masks, drafts=2)
        return token_ids, logprobs, sampler._settings.tallies[[4, 8]]

    (found, logprobs, tallies), (expected, expected_logprobs, expected_tallies) = map(
        sampled, (ops, ReferenceOps())
    )
    assert found == expected
    assert found[8:16] == [2, 3, 3, 0, 42, (VOCAB - 1) // 8 * 8, BAD_LOGITS, BAD_LOGITS]
    assert torch.equal(tallies, expected_tallies)
    assert np.array_equal(logprobs.ranks, expected_logprobs.ranks)
    assert np.array_equal(logprobs.token_ids, expected_logprobs.token_ids)
    np.testing.assert_allclose(logprobs.values, expected_logprobs.values, atol=2e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "top"), [(torch.bfloat16, 1), (torch.float16, 7), (torch.float32, 4)])
def test_the_alternatives_are_the_start_of_a_stable_sort(ops, dtype, top):
    logits = torch.randn(6, VOCAB, generator=torch.Generator().manual_seed(0))
    logits[1] = -logits[1].abs() - 1
    logits[2] = logits[2].round()  # many ties
    logits[3] = torch.where(logits[3] > 0, 0.0, -0.0)
    logits[4, 2:-1] = -torch.inf
    logits[5] = torch.linspace(-1, 1, VOCAB)  # the best share a block
    logits, tops = logits.to(DEVICE, dtype), torch.full((6,), top, device=DEVICE)
    table = ops.logprobs(logits, None, tops.int(), tops, top).cpu()
    values, ids = logits.cpu().double().log_softmax(-1).sort(descending=True, stable=True)
    assert torch.equal(table[3::2].T, ids[:, :top].int())
    torch.testing.assert_close(table[4::2].T.view(torch.float32), values[:, :top].float(), rtol=0, atol=2e-5)


def test_a_list_of_the_whole_vocabulary_leaves_the_other_rows_as_they_were(ops):
    logits = torch.randn(3, VOCAB, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    token_ids, tops = (
        torch.tensor([5, 6, 7], device=DEVICE).int(),
        torch.tensor([3, VOCAB, -1], device=DEVICE),
    )
    table = ops.logprobs(logits, 30.0, token_ids, tops, VOCAB).cpu()
    alone = ops.logprobs(logits, 30.0, token_ids, tops.clamp(max=3), 3).cpu()
    assert torch.equal(table[:9, 0], alone[:, 0]) and not table[9:, 0].any() and not table[:, 2].any()
    assert torch.equal(table[3::2, 1], logits[1].cpu().argsort(descending=True, stable=True).int())
    assert table[4::2, 1].view(torch.float32).exp().sum() == pytest.approx(1, abs=1e-4)
