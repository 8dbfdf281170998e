"""Norms, matrix products and experts against float64."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch
from support.kernel_rig import BOUND, DEVICE, relative_error

from snugllm._ops.interface import Experts, SideBranch
from snugllm._ops.reference import ReferenceOps
from snugllm._step import BAD_LOGITS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def doubled(value):
    if isinstance(value, torch.Tensor):
        return value.double()
    if isinstance(value, SideBranch):
        return SideBranch(*map(doubled, value))
    if is_dataclass(value):
        return replace(value, **{field.name: doubled(getattr(value, field.name)) for field in fields(value)})
    return value


def both(ops, name, *arguments, **options):
    expected = getattr(ReferenceOps(), name)(
        *map(doubled, arguments), **{k: doubled(v) for k, v in options.items()}
    )
    return getattr(ops, name)(*arguments, **options), expected


@pytest.mark.parametrize(("rows", "width"), [(1, 2816), (37, 96)])
def test_norm(ops, rows, width):
    assert relative_error(*both(ops, "norm", draw(rows, width), draw(width), 1e-6)) < BOUND


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["plain", "three readers", "experts", "no reader"])
def test_add_norm(ops, kind, dtype):
    rows, width = 3, 704
    stream, branch, parts = (draw(*shape, width, dtype=dtype) for shape in ([rows], [rows], [rows, 4]))
    a, b, c, d = draw(4, width, dtype=dtype)
    options = {
        "plain": {"next_norm": a},
        "three readers": {"next_norm": draw(3, width, dtype=torch.float32), "branch_norm": b},
        "experts": {
            "next_norm": a,
            "branch_norm": b,
            "side": SideBranch(parts, c, d),
            "scale": draw(1, dtype=dtype),
            "shrunk": 2.0**10,  # only so large a factor makes eps count
        },
        "no reader": {"next_norm": None, "branch_norm": b, "shrunk": 2.0**10},
    }[kind]
    for found, expected in zip(*both(ops, "add_norm", stream, branch, 1e-6, **options), strict=True):
        assert found.shape == expected.shape and relative_error(found, expected) < BOUND


@pytest.mark.parametrize("activation", ["gelu_tanh", "silu"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 704, 37), (1, 8448, 6), (5, 64, 48)])
def test_matrix_products(ops, rows, inputs, outputs, activation):
    x, weight = draw(rows, inputs), draw(2 * outputs, inputs, scale=inputs**-0.5)
    gated = draw(rows, 3, 2 * outputs)[:, 1]
    assert relative_error(*both(ops, "linear", x, weight)) < BOUND
    assert relative_error(*both(ops, "gated_linear", x, weight, activation)) < BOUND
    assert relative_error(*both(ops, "gate", x, weight, activation, gated)) < BOUND


def test_argmax_takes_the_first_best_and_fails_rows_that_are_not_finite(ops):
    logits = draw(5, 37 * 64).round()
    logits[1, 900], logits[2, 5], logits[3], logits[4, -1] = torch.nan, torch.inf, -torch.inf, 99
    expected = [int(logits[0].argmax()), BAD_LOGITS, BAD_LOGITS, BAD_LOGITS, 37 * 64 - 1]
    assert ops.argmax(logits.view(5, 37, 64)).tolist() == expected


def experts_of(count, hidden, width, per_token):
    gate_up, down = draw(count, 2 * width, hidden, scale=hidden**-0.5), draw(count, hidden, width, scale=0.1)
    return Experts(draw(count), gate_up, down, per_token)


@pytest.mark.parametrize("rows", [1, 7, 60, 600])
def test_experts(ops, rows):
    count, hidden, width = (24, 2816, 704) if DEVICE == "cuda" else (6, 80, 48)
    experts = experts_of(count, hidden, width, 3)
    # These are exact in 16 bits and distinct, so both sides choose alike.
    scores = torch.rand(rows, count, device=DEVICE).argsort() / 4 - 3
    found, expected = both(ops, "experts", draw(rows, hidden), scores.bfloat16(), experts, "gelu_tanh")
    assert relative_error(found.double().sum(1), expected.sum(1)) < BOUND


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("score", [0.0, float("nan")])
def test_a_row_whose_scores_tie_or_are_nan_spoils_no_other(ops, score):
    experts, x, scores = experts_of(6, 80, 48, 3), draw(4, 80), draw(4, 6)
    clean = ops.experts(x, scores, experts, "silu")
    scores[2] = score
    assert torch.equal(ops.experts(x, scores, experts, "silu")[[0, 1, 3]], clean[[0, 1, 3]])


@pytest.mark.parametrize("count", [1, 200])
def test_rounding_to_steps(ops, count):
    x, steps = 3 * draw(7, 200), torch.rand(count, device=DEVICE) / 20
    steps[1::9] = 0
    found, expected = ops.round_to_steps(x, steps), ReferenceOps().round_to_steps(x, steps)
    assert (found != expected).float().mean() < 0.002  # a GPU's division may put a tie on the other side
    assert relative_error(found, x) > 0.01
