"""float16, which is all that a card without bfloat16 has, at the magnitudes of the real Gemma 4."""

import pytest
import torch
from support.engines import generate, logprob_errors, open_engine
from support.exporters import FORMATS, export
from support.random_models import random_tokens, save_random_model

LARGEST_NORM_WEIGHT, LARGEST_RESIDUAL = 1248, 860
LAYER_SCALARS = (0.99, 0.03, 0.5, 0.9, 0.99, 0.7)
FEEDING_NORMS = ("input_layernorm", "pre_feedforward_layernorm")
FED_MATRICES = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")


def random_model(folder, shape):
    """Every expert runs, so that no near tie in the router can be tipped by rounding."""
    return save_random_model(folder, shape, **({"num_experts": 2} if shape == "gemma4-26b" else {}))


def mean_error(folder, device, oracle, form):
    """Of the logprobs. Also gives the oracle's largest output of an MLP."""
    oracle.save_pretrained(folder)
    if form:
        oracle = export(folder, folder / form, FORMATS[form])
        folder /= form
    peaks = []
    oracle.model.layers[0].mlp.register_forward_hook(lambda _, x, y: peaks.append(y.abs().max()))
    with open_engine(folder, device, dtype="float16") as engine:
        answers = generate(engine, [random_tokens(length, seed=length) for length in (1, 9, 70)], 8)
    assert all(answer.finish_reason == "length" for answer in answers)
    return torch.cat([logprob_errors(answer, oracle) for answer in answers]).mean(), max(peaks)


@pytest.mark.parametrize(
    ("shape", "form"),
    [("gemma4-26b", None), ("gemma4-26b", "w4a16"), ("gemma4-e2b", None)],
)
@torch.no_grad()
def test_huge_norm_weights_overflow_nothing(tmp_path, device, shape, form):
    oracle = random_model(tmp_path, shape)
    for layer, scalar in zip(oracle.model.layers, LAYER_SCALARS, strict=False):
        layer.layer_scalar.fill_(scalar)
        for name, weight in layer.named_parameters():
            if name.startswith(FEEDING_NORMS):
                weight[::8] *= LARGEST_NORM_WEIGHT / weight[::8].max()
            elif name.startswith(("post_attention_layernorm", "post_feedforward_layernorm.")):
                weight[::8] *= LARGEST_RESIDUAL / 6

    error, peak = mean_error(tmp_path, device, oracle, form)

    assert peak > 10 * torch.finfo(torch.float16).max
    assert error < 0.05  # a few dims carry everything here, which magnifies rounding


@pytest.mark.parametrize("form", [None, "w4a16", "fp8-channel"])
@torch.no_grad()
def test_branches_that_stay_small_beside_a_huge_norm_weight_lose_nothing(tmp_path, device, form):
    """They are shrunk all the same, to where the eps of the next norm would swamp them."""
    oracle = random_model(tmp_path, "gemma4-26b")
    for name, weight in oracle.named_parameters():
        if any(norm in name for norm in FEEDING_NORMS):
            weight[0] = LARGEST_NORM_WEIGHT
        elif any(matrix in name for matrix in FED_MATRICES):
            weight[..., 0] = 0

    error, _ = mean_error(tmp_path, device, oracle, form)

    assert error < 0.005
