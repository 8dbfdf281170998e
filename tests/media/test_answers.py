"""Prompts with images and audio, through whole engines, against transformers."""

import pytest
import torch
from support.adapters import save_adapter
from support.drafters import ALWAYS, save_random_drafter
from support.engines import DTYPES, TOLERANCES
from support.media_models import AUDIO, IMAGE, RATE, SHAPES, media_logprobs, picture, sound
from support.random_models import WINDOW

from snugllm import LLM, SamplingParams
from snugllm._kv_cache.capacity import budget_for
from snugllm._models.towers import Towers
from snugllm.lora.request import LoRARequest

GREEDY = SamplingParams(
    temperature=0, max_tokens=6, logprobs=4, ignore_eos=True, logit_bias={IMAGE: -100, AUDIO: -100}
)


def open_llm(model, device, **options):
    defaults = {"max_model_len": 512, "max_num_seqs": 8, "kv_cache_memory_bytes": 64 * 2**20}
    return LLM(model.folder, device=device, dtype=DTYPES[device], **defaults | options)


def prompt(text, images=(), sounds=()):
    return {"prompt": text, "multi_modal_data": {"image": list(images), "audio": [(s, RATE) for s in sounds]}}


def errors(model, given, output, soft_tokens=70):
    """Of every logprob that was reported. The oracle is fed the engine's own tokens."""
    data, answer = given["multi_modal_data"], output.outputs[0]
    token_ids = [*output.prompt_token_ids, *answer.token_ids[:-1]]
    expected = media_logprobs(
        model.oracle, token_ids, data["image"], [s for s, _ in data["audio"]], soft_tokens
    )
    rows = [*(output.prompt_logprobs or [None])[1:], *answer.logprobs]
    pairs = zip(rows, expected[-len(rows) :], strict=True)
    return torch.tensor(
        [entry.logprob - row[token] for ours, row in pairs for token, entry in ours.items()]
    ).abs()


def answer_and_check(llm, model, device, prompts, params=GREEDY, **oracle):
    outputs = llm.generate(prompts, params, use_tqdm=False)
    for given, output in zip(prompts, outputs, strict=True):
        assert errors(model, given, output, **oracle).max() < TOLERANCES[device]
    return outputs


def record_chunks(llm, monkeypatch):
    """Fills a list with (the chunk's start, its end, the media), for each chunk that has some."""
    chunks, submit = [], llm._engine.runner.submit

    def recording(step):
        chunks.extend((step.starts[i], step.starts[i] + step.counts[i], item) for i, item in step.media)
        return submit(step)

    monkeypatch.setattr(llm._engine.runner, "submit", recording)
    return chunks


def mixed_batch(shape):
    prompts = [
        prompt("Look at <|image|> and say what it is.", [picture()]),
        prompt("Only text, for longer than one window of the sliding layers."),
        prompt("<|image|><|image|>?", [picture(1, (40, 200)), picture(2, (5, 5))]),
    ]
    if SHAPES[shape][3] is not None:
        prompts.append(
            prompt("<|audio|> goes with <|image|><|audio|>", [picture(3)], [sound(), sound(1, 0.1)])
        )
    return prompts


@pytest.mark.parametrize("shape", ["e2b", "12b"])
def test_an_adapter_on_every_linear_layer_reaches_the_towers(models, device, tmp_path, shape):
    model, prompts = models(shape), mixed_batch(shape)[-1:] * 2
    tuned = type(model)(model.folder, save_adapter(tmp_path, model.oracle))
    requests = [LoRARequest("tuned", 1, tmp_path), None]
    outputs = open_llm(model, device, enable_lora=True).generate(prompts, GREEDY, lora_request=requests)
    for oracle, given, output in zip((tuned, model), prompts, outputs, strict=True):
        assert errors(oracle, given, output).max() < TOLERANCES[device]


def test_drafts_go_on_from_images(models, device, tmp_path):
    model = models(shape := next(iter(SHAPES)))
    save_random_drafter(tmp_path, model.oracle.config)
    llm = open_llm(model, device, speculative_config={"model": str(tmp_path), **ALWAYS})
    answer_and_check(llm, model, device, mixed_batch(shape))
    assert llm._engine.stats().speculation.drafts


@pytest.mark.parametrize("tokens", [80, 1024])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_mixed_batch_matches_transformers(models, shape, device, tokens):
    llm = open_llm(models(shape), device, max_num_batched_tokens=tokens)
    answer_and_check(llm, models(shape), device, mixed_batch(shape))
    scored = GREEDY.clone()
    scored.prompt_logprobs = 0
    answer_and_check(llm, models(shape), device, mixed_batch(shape), scored)


@pytest.mark.parametrize(
    ("form", "most"),
    [("int8_per_token_head", 0.02), ("fp8_per_token_head", 0.05), ("int4_per_token_head", 0.2)],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_quantized_cache_stays_close_to_transformers(models, shape, device, form, most):
    llm = open_llm(models(shape), device, max_num_batched_tokens=80, kv_cache_dtype=form)
    scored = GREEDY.clone()
    scored.prompt_logprobs = 0
    given = mixed_batch(shape)[-1]
    (output,) = llm.generate(given, scored, use_tqdm=False)
    assert errors(models(shape), given, output).mean() < most


@pytest.mark.parametrize("shape", ["31b", "12b"])
def test_an_image_of_1120_tokens_runs_in_one_chunk(models, shape, device, monkeypatch):
    settings = {"mm_processor_kwargs": {"max_soft_tokens": 1120}, "max_num_batched_tokens": 1130}
    llm = open_llm(models(shape), device, max_model_len=1400, **settings)
    chunks = record_chunks(llm, monkeypatch)
    given = prompt(
        "Words that would push its end past the chunk's: <|image|> Well?", [picture(0, (480, 336))]
    )
    answer_and_check(llm, models(shape), device, [given], soft_tokens=1120)
    ((start, end, image),) = chunks
    assert image.length == 1120 > WINDOW
    assert 0 < start <= image.start and image.end <= end


@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_same_image_hits_the_prefix_cache(models, shape, device):
    llm, text = (
        open_llm(models(shape), device),
        "The same words, two links or more of them: <|image|> What is it, then?",
    )
    first, other, again = (
        answer_and_check(llm, models(shape), device, [prompt(text, [picture(seed)])])[0] for seed in (0, 1, 0)
    )
    assert first.prompt_token_ids == other.prompt_token_ids
    start = first.prompt_token_ids.index(IMAGE)
    assert other.num_cached_tokens <= start
    assert again.num_cached_tokens >= start + first.prompt_token_ids.count(IMAGE)


def test_a_prefix_hit_may_end_anywhere_inside_an_image(models, device):
    llm, left = open_llm(models("12b"), device), set()
    for words in range(0, 16, 3):
        given = [prompt("x" * words + "<|image|>", [picture(words)])]
        answer_and_check(llm, models("12b"), device, given)
        (output,) = answer_and_check(llm, models("12b"), device, given)
        left.add(len(output.prompt_token_ids) - 1 - output.num_cached_tokens)
    assert left & {2, 3, 4, 5, 6, 7} and max(left) > 8


def test_a_tower_runs_once_for_all_chunks_and_samples(models, device, monkeypatch):
    llm = open_llm(models("e2b"), device, max_num_batched_tokens=7, enable_prefix_caching=False)
    chunks, kinds, encode = record_chunks(llm, monkeypatch), [], Towers.__call__
    monkeypatch.setattr(Towers, "__call__", lambda *args: kinds.append(args[1]) or encode(*args))
    twice = GREEDY.clone()
    twice.n, twice.temperature = 2, 1
    answer_and_check(
        llm, models("e2b"), device, [prompt("<|image|><|audio|>", [picture()], [sound()])], twice
    )
    assert kinds == ["image", "audio"] and len(chunks) > 20


def test_disable_chunked_mm_input_keeps_causal_media_whole(models, monkeypatch):
    llm = open_llm(models("e2b"), "cpu", max_num_batched_tokens=80, disable_chunked_mm_input=True)
    chunks = record_chunks(llm, monkeypatch)
    answer_and_check(llm, models("e2b"), "cpu", mixed_batch("e2b"))
    assert len(chunks) == 6 and all(start <= item.start and item.end <= end for start, end, item in chunks)


def test_preempted_requests_get_their_images_back(models, device):
    budget = budget_for(open_llm(models("12b"), device)._engine.layout, 200, requests=2)
    llm = open_llm(models("12b"), device, kv_cache_memory_bytes=budget, max_num_batched_tokens=80)
    long = GREEDY.clone()
    long.max_tokens = 220
    prompts = [prompt("<|image|>Go on.", [picture(seed)]) for seed in range(2)]
    answer_and_check(llm, models("12b"), device, prompts, long)
    assert llm._engine.stats().preemptions


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["e2b", "31b"])
def test_the_measured_cache_leaves_room_for_the_largest_inputs(models, shape):
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    llm = LLM(models(shape).folder, device="cuda", gpu_memory_utilization=0.1, max_model_len=2048)
    torch.cuda.reset_peak_memory_stats()
    given = prompt("<|image|>", [picture(0, (480, 336))]) | {"mm_processor_kwargs": {"max_soft_tokens": 1120}}
    if shape == "e2b":
        given["prompt"] += "<|audio|>"
        given["multi_modal_data"]["audio"] = (sound(seconds=30), RATE)
    (output,) = llm.generate(given, GREEDY, use_tqdm=False)
    assert output.outputs[0].finish_reason == "length"
    assert torch.cuda.max_memory_allocated() - before < 0.1 * total


def test_two_ranks_each_encode_the_media(models):
    llm = open_llm(models("e2b"), "cpu", max_num_batched_tokens=80, tensor_parallel_size=2)
    answer_and_check(llm, models("e2b"), "cpu", mixed_batch("e2b")[-1:])


def test_only_the_same_image_comes_back_from_the_host_tier(models):
    sizes = {"max_model_len": 160, "kv_cache_memory_bytes": 2**21, "kv_offloading_size": 0.05}
    llm = open_llm(models("12b"), "cpu", **sizes)
    prompts = [prompt("<|image|> What is it, then? Say it in a word.", [picture(seed)]) for seed in range(8)]
    first, again = ([llm.generate(given, SamplingParams(max_tokens=1))[0] for given in prompts] for _ in "ab")
    assert not any(output.num_cached_tokens for output in first)
    assert all(output.num_cached_tokens > output.prompt_token_ids.count(IMAGE) for output in again)
    answer_and_check(llm, models("12b"), "cpu", prompts[:1])
    assert llm._engine.stats().host_hit_tokens
