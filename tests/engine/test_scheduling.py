"""However a request is chunked, batched, cached or preempted, it gets the oracle's answer."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.engines import (
    TOLERANCES,
    assert_like_the_oracle,
    engine_options,
    generate,
    on_both_runners,
    open_engine,
)
from support.graphs import give_graphs
from support.random_models import VOCAB_SIZE, WINDOW, oracle_logits, random_tokens, save_random_model

from snugllm._engine.messages import EngineRequest
from snugllm._engine.startup import plan_setup
from snugllm._kv_cache.capacity import budget_for
from snugllm._step import Sampling


def pool_for(model, device, length, requests=1):
    return budget_for(plan_setup(engine_options(model.folder, device)).layout, length, requests)


@on_both_runners
@pytest.mark.parametrize("chunk", [WINDOW - 7, 4 * WINDOW], ids=["short chunks", "long chunks"])
def test_prompts_around_and_far_past_the_window_alone_and_batched(model, device, chunk):
    prompts = [random_tokens(n, seed=n) for n in (WINDOW - 1, WINDOW, WINDOW + 1, 17 * WINDOW)]
    options = {"max_num_batched_tokens": chunk, "enable_prefix_caching": False}
    with open_engine(model.folder, device, **options) as engine:
        alone = [answer for prompt in prompts for answer in generate(engine, [prompt], 4)]
        batched = generate(engine, prompts, 4)
    assert_like_the_oracle(alone + batched, model.oracle, device)


def test_a_graph_takes_the_rows_that_go_on_through_kv_shared_layers(kv_shared):
    prompts = [random_tokens(n, seed=n) for n in (30, 3, 90, 20, 8, 41)]
    with open_engine(
        kv_shared.folder, "cpu", overlap=True, max_num_seqs=6, max_num_batched_tokens=64
    ) as engine:
        graphs = give_graphs(engine.runner)
        graphs.load = Mock(wraps=graphs.load)
        answers = generate(engine, prompts, 6)
    first = graphs.load.call_args_list[0].args[0]
    assert (first.starts.tolist(), first.counts.tolist()) == ([0, 29], [3, 1])
    assert_like_the_oracle(answers, kv_shared.oracle, "cpu")


MIXED = [
    Sampling(temperature=1, top_k=40, top_p=0.9, seed=1, logprobs=2),
    Sampling(temperature=1, top_p=0.5, seed=2, logit_bias={7: 5.0}),
    Sampling(frequency_penalty=2, min_tokens=9, stop_token_ids=frozenset({5002}), logprobs=0),
    Sampling(temperature=2, min_p=0.3, repetition_penalty=1.5, seed=3),
    Sampling(),
]


def test_a_graph_picks_the_tokens_that_the_sampler_does(tmp_path, device):
    save_random_model(tmp_path, "llama", vocab_size=5003)

    def answers(engine):
        found = [[] for _ in MIXED]
        for n, sampling in enumerate(MIXED):
            engine.add(EngineRequest(str(n), random_tokens(9, seed=n), 4 * n + 4, sampling))
        while engine.has_work:
            for output in engine.step():
                alternatives = output.logprobs and output.logprobs.token_ids.tolist()
                found[int(output.request_id)].append((output.token_ids, alternatives))
        return found

    with open_engine(tmp_path, device, overlap=True, enable_prefix_caching=False) as engine:
        graphs, picker = give_graphs(engine.runner), engine.runner.picker
        picker.stages = Mock(wraps=picker.stages)
        replayed = answers(engine)
        assert not picker.stages.called
        graphs.load_pick = Mock(return_value=None)
        assert answers(engine) == replayed
        assert picker.stages.call_count == 4 * len(MIXED)


CONDITIONS = {
    "overlap": {"overlap": True},
    "no overlap": {"overlap": False},
    "no graphs": {"enforce_eager": True},
    "tiny steps": {"max_num_batched_tokens": 11, "overlap": True},
    "torch attention": {"attention_backend": "TORCH_SDPA"},
    "plain rows": {"compact_kv_rows": False, "attention_backend": "TORCH_SDPA"},
}


@on_both_runners
@pytest.mark.parametrize("condition", CONDITIONS)
def test_more_requests_than_slots_with_a_common_start(dense, device, condition):
    if device == "jax" and CONDITIONS[condition].keys() & {"enforce_eager", "attention_backend"}:
        pytest.skip("the JAX runner refuses this option")
    prompts = [random_tokens(40) + random_tokens(7 * seed, seed) for seed in range(1, 8)]
    with open_engine(dense.folder, device, max_num_seqs=3, **CONDITIONS[condition]) as engine:
        answers = generate(engine, prompts, 12)
    assert [answer.cached_tokens for answer in answers] == [0] + [32] * 6
    assert_like_the_oracle(answers, dense.oracle, device)


@on_both_runners
@pytest.mark.parametrize(("caching", "overlap"), [(False, False), (True, True)])
def test_preempted_requests_carry_on_where_they_were(model, device, caching, overlap):
    prompts = [random_tokens(5 + seed, seed) for seed in range(4)]
    options = {"max_model_len": 160, "kv_cache_memory_bytes": pool_for(model, device, 160, requests=2)}
    with open_engine(model.folder, device, overlap, enable_prefix_caching=caching, **options) as engine:
        answers = generate(engine, prompts, 150)
        assert engine.stats().preemptions > 0
    assert [len(answer.tokens) for answer in answers] == [150] * 4
    assert_like_the_oracle(answers, model.oracle, device)


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_seeded_sampling_with_penalties_survives_preemption(dense, device):
    prompts = [random_tokens(5 + seed, seed) for seed in range(4)]
    sampling = {
        "temperature": 1.0,
        "top_k": 20,
        "seed": 7,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.2,
    }
    runs = []
    for requests in (2, 4):
        pool = pool_for(dense, device, 160, requests)
        with open_engine(dense.folder, device, True, max_model_len=160, kv_cache_memory_bytes=pool) as engine:
            runs.append([answer.tokens for answer in generate(engine, prompts, 150, **sampling)])
            assert (engine.stats().preemptions > 0) == (requests == 2)
    assert runs[0] == runs[1]


@on_both_runners
def test_the_smallest_pool_answers_the_longest_prompt_and_then_a_short_one(model, device):
    pool = pool_for(model, device, 300)
    with open_engine(model.folder, device, max_model_len=300, kv_cache_memory_bytes=pool) as engine:
        answers = generate(engine, [random_tokens(299), random_tokens(5, seed=1)], 10)
    assert [len(answer.tokens) for answer in answers] == [1, 10]
    assert_like_the_oracle(answers, model.oracle, device)


@on_both_runners
def test_chats_that_fill_most_of_the_pool_resume_with_the_uncached_answer(model, device):
    """The template drops four tokens from the end of the old prompt."""
    chats = 5
    layout = plan_setup(engine_options(model.folder, device)).layout
    # Besides its window, a chat keeps the slack before its prompt's end, and its answer.
    pool = int(chats * layout.slabs_per_request(260, chunk=64) / 0.8) * layout.slab_bytes
    prompts, previous = [random_tokens(200, seed) for seed in range(chats)], [0] * chats
    with open_engine(model.folder, device, max_model_len=300, kv_cache_memory_bytes=pool) as engine:
        for turn in range(3):
            for chat, prompt in enumerate(prompts):
                [answer] = generate(engine, [prompt], 5)
                assert answer.cached_tokens > previous[chat] - 4 - 16
                assert_like_the_oracle([answer], model.oracle, device)
                previous[chat] = len(prompt)
                prompts[chat] = prompt[:-4] + answer.tokens + random_tokens(20, seed=100 + turn)


@on_both_runners
def test_prompt_logprobs_across_chunks_and_beside_a_decode(model, device):
    prompt = random_tokens(100)
    with open_engine(model.folder, device, max_num_batched_tokens=30) as engine:
        engine.add(EngineRequest("other", random_tokens(3, seed=1), 9, Sampling()))
        engine.add(EngineRequest("scored", prompt, 1, Sampling(prompt_logprobs=2)))
        outputs = []
        while engine.has_work:
            outputs += engine.step()
    [scores] = [output.prompt_logprobs for output in outputs if output.request_id == "scored"]
    assert scores.token_ids[:, 0].tolist() == prompt[1:]
    logprobs = oracle_logits(model.oracle, prompt[:-1]).log_softmax(-1).numpy()
    expected = np.take_along_axis(logprobs, scores.token_ids, axis=1)
    assert np.abs(scores.values - expected).max() < TOLERANCES[device]


@on_both_runners
def test_nan_logits_fail_their_request_and_no_other(dense, device, tmp_path):
    poison = VOCAB_SIZE - 1
    tensors = load_file(dense.folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][poison] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((dense.folder / "config.json").read_bytes())
    clean = list(range(3, 60))

    with open_engine(tmp_path, device, overlap=True) as engine:
        bad, beside = generate(engine, [[*range(100, 120), poison, *clean], clean], 6)
        [after] = generate(engine, [list(range(70, 180))], 6)  # on the slabs that hold the NaNs
    assert (bad.tokens, bad.finish_reason) == ([], "error")
    assert_like_the_oracle([beside, after], dense.oracle, device)
