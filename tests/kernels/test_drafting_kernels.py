"""The kernels that guess drafts, and hand tokens from step to step."""

import pytest
import torch
from support.kernel_rig import DEVICE

from snugllm._ops.reference import ReferenceOps
from snugllm._ops.reference.packed import dequantize
from snugllm._step import BAD_LOGITS, LAST_SAMPLED, NO_DRAFT, REJECTED
from snugllm._weights.matrices import quantize_rows, split_nibbles


def ints(rows, dtype=torch.int32):
    return torch.tensor(rows, dtype=dtype, device=DEVICE)


def latest():
    token_ids = [[1, 2, 3, 4], [5, 6, NO_DRAFT, NO_DRAFT], [BAD_LOGITS, 7, 8, 9]]
    return ints([token_ids, [list(range(first, first + 4)) for first in (10, 20, 30)]])


@pytest.fixture(params=["kernel", "reference"])
def both_ops(request, ops):
    return ops if request.param == "kernel" else ReferenceOps()


def test_rows_that_await_a_sample_are_filled_in(both_ops):
    inputs = ints([[LAST_SAMPLED] * 6 + [40, 41, 42], [0] * 6 + [0, 1, 2], [2] * 3 + [1] * 3 + [0] * 3])
    expected = ints([[0, 7, 8, 5, 6, 0, 40, 41, 42], [30, 31, 32, 20, 21, 22, 0, 1, 2], inputs[2].tolist()])
    for stride in 1, 3:
        out = inputs.new_zeros(3, 12)[:, : 9 // stride]
        both_ops.resolve(latest(), inputs, 3, out)
        assert torch.equal(out, expected[:, ::stride])


@pytest.mark.parametrize(
    ("sampled", "verdicts", "token_ids"),
    [
        ([[50], [51]], None, [[50], [51]]),
        ([[6, 50, 51], [2, 3, 52]], None, [[6, 50, NO_DRAFT], [2, 3, 52]]),
        (
            [[50, 0, 0, 0], [2, 51, 4, 0]],
            None,
            [[50, REJECTED, NO_DRAFT, NO_DRAFT], [2, 51, REJECTED, REJECTED]],
        ),
        ([[50, 51, 52], [2, 3, 53]], [[1, 1], [0, 0]], [[6, 51, NO_DRAFT], [2, REJECTED, REJECTED]]),
    ],
)
def test_samples_are_kept_up_to_the_first_wrong_draft(both_ops, sampled, verdicts, token_ids):
    table, expected, width = latest(), latest(), len(sampled[0])
    verdicts = verdicts and ints(verdicts, torch.bool)
    found = both_ops.accept(table, ints([1, 0], torch.int64), ints(sampled), verdicts)
    counts = [sum(token >= 0 for token in row) for row in token_ids]
    assert [part.tolist() for part in found] == [token_ids, counts, [counts[0] - 1, width + counts[1] - 1]]
    for slot, row, count in zip((1, 0), token_ids, counts, strict=True):
        expected[0, slot, 0] = row[count - 1]
        expected[1, slot] += count
    assert torch.equal(table, expected)


@pytest.mark.parametrize("joined", [False, True])
def test_embeddings_are_scaled_and_joined(ops, joined):
    table, beside = torch.randn(2, 9, 1100, device=DEVICE).bfloat16()
    arguments = table, ints([8, 0, 3, 3]), table.dtype, 33.25, beside[:4] if joined else None
    assert torch.equal(ops.embed(*arguments), ReferenceOps().embed(*arguments))


@pytest.mark.parametrize("vocab_size", [500, 9001])
def test_a_shortlist_finds_the_best_token_of_an_int8_head(both_ops, vocab_size):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(vocab_size, 96, generator=generator), torch.randn(3, 96, generator=generator)
    # Near ties, which four bits cannot decide.
    weight[100:164] = x[0] + 0.05 * weight[100:164]
    weight[-64:] = x[1] + 0.05 * weight[-64:]
    x[2] = torch.nan
    head, x = quantize_rows(weight.to(DEVICE), "uint8"), x.to(DEVICE)
    high_bits, low_bits = split_nibbles(head)
    rough, exact = (x @ dequantize(matrix, torch.float32).T for matrix in (high_bits, head))
    *found, from_nan = both_ops.refined_argmax(rough, x, low_bits, high_bits.row_scales).tolist()
    assert found == exact[:2].argmax(1).tolist() != rough[:2].argmax(1).tolist()
    assert 0 <= from_nan < vocab_size
