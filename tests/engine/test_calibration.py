"""The bases that start-up fits to the model."""

import pytest
import torch
from support.engines import generate, logprob_errors, open_engine
from support.random_models import random_tokens, save_random_model

from snugllm._ops.reference.basis import from_stored, to_stored
from snugllm._runner import torch_runner

INT8, INT4 = "int8_per_token_head", "int4_per_token_head"


def save_edited_model(folder, edit):
    oracle = save_random_model(folder, "qwen2", head_dim=64, max_position_embeddings=32768)
    with torch.no_grad():
        for layer in oracle.model.layers:
            edit(layer.self_attn)
    oracle.save_pretrained(folder)
    return oracle


def put_keys_off_centre(attention):
    """As in trained models: in the dims that rope turns slowly."""
    attention.k_proj.bias.view(-1, 2, 32)[..., -3:] = 12


def mean_error(folder, oracle, device, fmt, prompt_length):
    with open_engine(folder, device, kv_cache_dtype=fmt, max_model_len=2048) as engine:
        [answer] = generate(engine, [random_tokens(prompt_length)], 24)
    assert answer.finish_reason == "length"
    return logprob_errors(answer, oracle).mean()


def bases_of(engine):
    return [basis.clone() for c in engine.runner.pool.caches for basis in (c.key_basis, c.value_basis)]


@pytest.mark.parametrize(("fmt", "prompt_length"), [(INT4, 40), (INT4, 1200), (INT8, 40)])
def test_keys_that_lie_off_centre_lose_far_less(tmp_path, monkeypatch, device, fmt, prompt_length):
    if (device, fmt) == ("cuda", INT8):
        pytest.skip("16-bit arithmetic hides int8's error")
    oracle = save_edited_model(tmp_path, put_keys_off_centre)
    calibrated = mean_error(tmp_path, oracle, device, fmt, prompt_length)
    monkeypatch.setattr(torch_runner, "calibrate", lambda *_: None)
    assert calibrated < 0.7 * mean_error(tmp_path, oracle, device, fmt, prompt_length)


@pytest.mark.parametrize("fault", ["no keys", "constant rows", "dead dims"])
def test_degenerate_statistics_are_harmless(tmp_path, fault):
    def edit(attention):
        if fault == "no keys":
            for tensor in attention.k_proj.weight, attention.k_proj.bias:
                tensor.zero_()
        elif fault == "constant rows":
            for projection in attention.q_proj, attention.k_proj, attention.v_proj:
                projection.weight.zero_()
                projection.bias.fill_(-0.5)
        else:
            for tensor in attention.q_proj.weight, attention.q_proj.bias:
                tensor[::2] = 0

    oracle = save_edited_model(tmp_path, edit)
    assert mean_error(tmp_path, oracle, "cpu", INT8, 40) < 0.02
    assert mean_error(tmp_path, oracle, "cpu", INT4, 40) < 0.25


def test_bases_depend_on_no_limit_and_no_request(model, device):
    with open_engine(model.folder, device, kv_cache_dtype=INT4) as engine:
        generate(engine, [random_tokens(100)], 4)
        first = bases_of(engine)
    small = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 16, "seed": 5}
    with open_engine(model.folder, device, kv_cache_dtype=INT4, **small) as engine:
        assert all(map(torch.equal, first, bases_of(engine)))
    assert all(basis[:, 1].norm(dim=-1).sub(2**0.5).abs().max() < 1e-4 for basis in first)


def test_a_fitted_basis_keeps_scores_and_rows(dense):
    with open_engine(dense.folder, "cpu", kv_cache_dtype=INT4) as engine:
        cache = engine.runner.pool.caches[0]
    fmt, basis = cache.group.format, cache.key_basis
    keys, queries = torch.randn(2, len(basis), 9, basis.shape[-1], generator=torch.Generator().manual_seed(0))
    stored = to_stored(keys, fmt, basis)
    torch.testing.assert_close(from_stored(stored, fmt, basis), keys)
    scores = to_stored(queries, fmt, basis, queries=True) @ stored.mT
    torch.testing.assert_close(scores, queries @ keys.mT, atol=1e-3, rtol=0)
