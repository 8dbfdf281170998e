"""Several ranks give the logits of one. The ranks' processes are started once, and load model after model."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import transformers
from support.drafters import ALWAYS
from support.engines import engine_options, generate, open_engine
from support.exporters import FORMATS, export
from support.media_models import RATE, picture, save_media_model, sound
from support.random_models import random_tokens, save_random_model
from support.tiny import MODELS, tiny_model, user_says

from snugllm import LLM, SamplingParams
from snugllm._distributed.runner import ParallelRunner, start_group
from snugllm._engine.engine import Engine
from snugllm._engine.messages import EngineRequest
from snugllm._step import Sampling

# The ranks' sums are rounded in another order, which now and then tips a code of a quantized cache.
TOLERANCES = {"auto": 1e-4, "float16": 0.005, "int8_per_token_head": 0.02, "int4_per_token_head": 0.2}
PROMPTS = [random_tokens(140), random_tokens(5, seed=1)]  # the first is longer than any window
SMALL = {"max_logprobs": -1, "kv_cache_memory_bytes": 2**24}


class BorrowingRunner(ParallelRunner):
    def close(self):
        pass


@pytest.fixture(scope="module")
def make_runner():
    groups = {}

    def make(setup):
        if setup.placement.ranks not in groups:
            groups[setup.placement.ranks] = start_group(setup)
        return BorrowingRunner(setup, groups[setup.placement.ranks])

    yield make
    for group in groups.values():
        group.close()


@pytest.fixture
def split_engine(make_runner):
    def make(folder, ranks, **options):
        settings = engine_options(folder, "cpu", tensor_parallel_size=ranks, **SMALL | options)
        return closing(Engine(settings, make_runner, overlap=True))

    return make


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """In groups of 32, four ranks get unequal parts of its MLP and its experts."""
    folder = tmp_path_factory.mktemp("moe")
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    save_random_model(folder, "gemma4-26b", intermediate_size=160, moe_intermediate_size=224, **layers)
    return folder


@pytest.fixture(scope="module", params=[*MODELS, "moe", "w4a16"])
def model(request, moe, tmp_path_factory):
    if request.param == "w4a16":
        export(moe, folder := tmp_path_factory.mktemp("w4a16"), FORMATS["w4a16"])
        return folder
    return moe if request.param == "moe" else tiny_model(request.param)


def all_logprobs(engine):
    """The whole vocabulary's, after each prompt and each of two tokens that are forced on it."""
    sampling = Sampling(logprobs=engine.spec.vocab_size, logit_bias={70: 1e4})
    rows = {}
    for index, prompt in enumerate(PROMPTS):
        engine.add(EngineRequest(str(index), prompt, 3, sampling))
    while engine.has_work:
        for output in engine.step():
            by_id = output.logprobs.token_ids[0, 1:].argsort()
            rows.setdefault(output.request_id, []).append(output.logprobs.values[0, 1:][by_id])
    return np.array([rows[index] for index in sorted(rows)])


def assert_like_one_rank(split_engine, folder, sizes, **options):
    with open_engine(folder, "cpu", **SMALL | options) as engine:
        expected = all_logprobs(engine)
    for ranks in sizes:
        with split_engine(folder, ranks, **options) as engine:
            error = np.abs(all_logprobs(engine) - expected).max()
        assert error < TOLERANCES[options.get("kv_cache_dtype", "auto")], f"{ranks} ranks"


@pytest.mark.parametrize("cache", ["float16", "int8_per_token_head", "int4_per_token_head"])
def test_two_and_four_ranks_match_one(split_engine, model, cache):
    assert_like_one_rank(split_engine, model, (2, 4), kv_cache_dtype=cache)


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_accept_the_drafts_that_one_does(split_engine, name):
    folder, config = tiny_model(name), {"model": tiny_model(f"{name}-assistant"), **ALWAYS}
    chat = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    counting = chat(user_says("Continue: 7, 8, 9"), add_generation_prompt=True)["input_ids"]
    found = []
    for opened in (
        open_engine(folder, "cpu", speculative_config=config),
        split_engine(folder, 2, speculative_config=config),
    ):
        with opened as engine:
            found.append(
                (generate(engine, [counting], 12)[0].tokens, engine.stats().speculation.accepted_by_place)
            )
    assert found[0] == found[1] and found[0][1][0] > 0


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 261}),
        ("phi3", {}),  # whose projections are fused
        ("gemma3n", {}),  # whose MLP takes statistics over its whole width
    ],
)
def test_other_families(split_engine, tmp_path, shape, fields):
    save_random_model(tmp_path, shape, **fields)
    assert_like_one_rank(split_engine, tmp_path, (2,))


def test_ranks_go_on_from_the_same_drawn_tokens(split_engine, moe):
    sampling = {"temperature": 1.5, "top_p": 0.9, "presence_penalty": 1.0, "seed": 5}
    with open_engine(moe, "cpu") as engine:
        expected = generate(engine, PROMPTS, 6, **sampling)

    with split_engine(moe, 2, max_num_batched_tokens=64) as engine:
        answers = generate(engine, PROMPTS, 6, **sampling)

    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]


def test_images_and_audio_reach_every_rank(make_runner, tmp_path, monkeypatch):
    save_media_model(tmp_path, "e2b")
    media = {"image": [picture(0)], "audio": [(sound(0), RATE)]}
    prompt = {"prompt": "a<|image|>b<|audio|>c", "multi_modal_data": media}

    def logprob(**options):
        llm = LLM(tmp_path, device="cpu", max_model_len=512, **SMALL, **options)
        (output,) = llm.generate(
            prompt, SamplingParams(temperature=0, max_tokens=2, logprobs=1), use_tqdm=False
        )
        return output.outputs[0].cumulative_logprob

    expected = logprob()
    monkeypatch.setattr("snugllm._frontend.local_model.Engine", partial(Engine, make_runner=make_runner))

    assert logprob(tensor_parallel_size=2) == pytest.approx(expected, abs=TOLERANCES["auto"])


def test_each_rank_keeps_its_share_of_the_host_tier(moe, split_engine):
    sizes = {"max_model_len": 160, "kv_cache_memory_bytes": 2**17, "kv_offloading_size": 2**-8}
    with split_engine(moe, 2, **sizes) as engine:
        generate(engine, PROMPTS[:1], 1)
        (resident,) = generate(engine, PROMPTS[:1], 4)
        generate(engine, [random_tokens(150, seed) for seed in range(2, 10)], 1)
        (restored,) = generate(engine, PROMPTS[:1], 4)
        stats = engine.stats()
    assert restored == resident
    assert stats.host_hit_tokens == restored.cached_tokens == 128
    assert stats.host_slabs_total == 2**22 // stats.slab_bytes
