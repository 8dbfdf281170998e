"""`LLM.generate` and `LLM.chat`, on a random model that transformers also runs."""

import gc
import io
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from support.random_models import oracle_logits
from support.toy import BOS, END, EOS, VOCAB_SIZE, ids_of, only, save_toy_model
from tqdm import tqdm

from snugllm import LLM, SamplingParams

OPTIONS = {"device": "cpu", "kv_cache_memory_bytes": 2**22, "max_model_len": 256}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("toy")


@pytest.fixture(scope="module", autouse=True)
def oracle(folder):
    return save_toy_model(folder)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **OPTIONS)


def answer(llm, prompt="Hi", **params):
    (output,) = llm.generate(prompt, SamplingParams(**params), use_tqdm=False)
    return output.outputs[0]


def generated_ids(outputs):
    return [completion.token_ids for output in outputs for completion in output.outputs]


def test_tokens_and_logprobs_are_the_oracles(llm, oracle):
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=1)

    (output,) = llm.generate("Hello", params)

    (completion,), prompt = output.outputs, output.prompt_token_ids
    tokens = prompt + completion.token_ids
    expected = oracle_logits(oracle, tokens[:-1]).log_softmax(-1)
    assert (output.prompt, prompt, output.finished) == ("Hello", [BOS, *ids_of("Hello")], True)
    assert completion.token_ids == expected[len(prompt) - 1 :].argmax(-1).tolist()
    assert output.prompt_logprobs[0] is None
    rows = output.prompt_logprobs[1:] + completion.logprobs
    for token, row, truth in zip(tokens[1:], rows, expected, strict=True):
        assert {token, truth.argmax().item()} <= row.keys()
        for listed, entry in row.items():
            assert entry.logprob == pytest.approx(truth[listed].item(), abs=1e-4)
            assert entry.rank == 1 + (truth > truth[listed]).sum()
    total = expected[len(prompt) - 1 :].amax(-1).sum().item()
    assert completion.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_every_form_of_a_prompt_gives_the_same_answer(llm):
    ids = [BOS, *ids_of("Hi")]
    forms = ["Hi", "<bos>Hi", {"prompt": "Hi"}, ids, np.array(ids), {"prompt_token_ids": ids}]

    together = llm.generate(forms, GREEDY)
    alone = [output for form in forms for output in llm.generate(form, GREEDY)]

    assert generated_ids(together + alone) == [together[0].outputs[0].token_ids] * 2 * len(forms)
    assert len({output.request_id for output in together + alone}) == 2 * len(forms)


def test_token_ids_get_no_start_token(llm):
    assert llm.generate(ids_of("Hi"), GREEDY)[0].prompt_token_ids == ids_of("Hi")


def test_outputs_keep_the_prompts_order_with_params_for_each(llm):
    params = [SamplingParams(max_tokens=count, logit_bias=only(c)) for count, c in ((5, "a"), (1, "b"))]

    assert [output.outputs[0].text for output in llm.generate(["1", "2"], params)] == ["aaaaa", "b"]
    assert llm.generate([]) == []


def test_seeded_samples_differ_from_each_other_and_repeat_in_any_batch(llm):
    params = SamplingParams(n=3, seed=1, ignore_eos=True)

    alone = llm.generate("Hi", params)
    in_batch = llm.generate(["Other", "Hi"], params)

    assert [completion.index for completion in alone[0].outputs] == [0, 1, 2]
    assert len(set(map(tuple, generated_ids(alone)))) == 3
    assert generated_ids(alone) == generated_ids(in_batch[1:])
    assert answer(llm, ignore_eos=True).token_ids != answer(llm, ignore_eos=True).token_ids


@pytest.mark.parametrize(
    ("params", "text", "length", "finish_reason", "stop_reason"),
    [
        ({"logit_bias": only("a")}, "a" * 16, 16, "length", None),
        ({"logit_bias": only("a"), "max_tokens": None}, "a" * 253, 253, "length", None),
        ({"logit_bias": only("a"), "detokenize": False}, "", 16, "length", None),
        ({"logit_bias": only("a"), "stop": "aaa"}, "", 3, "stop", "aaa"),
        ({"logit_bias": only("a"), "stop": "aa", "include_stop_str_in_output": True}, "aa", 2, "stop", "aa"),
        ({"logit_bias": only("a"), "stop": "a", "min_tokens": 3}, "aaa", 4, "stop", "a"),
        ({"logit_bias": only("a"), "stop": "ab", "max_tokens": 2}, "aa", 2, "length", None),
        ({"logit_bias": only("a"), "stop_token_ids": ids_of("a")}, "", 1, "stop", ids_of("a")[0]),
        ({"logit_bias": {EOS: 100}}, "", 1, "stop", None),
        ({"logit_bias": {END: 100}}, "", 1, "stop", END),
        ({"logit_bias": {EOS: 200} | only("a"), "min_tokens": 2}, "aa", 3, "stop", None),
        ({"logit_bias": {EOS: 100}, "ignore_eos": True}, "", 16, "length", None),
        ({"logit_bias": {BOS: 100}, "skip_special_tokens": False}, "<bos>" * 16, 16, "length", None),
    ],
)
def test_how_a_sequence_ends(llm, params, text, length, finish_reason, stop_reason):
    completion = answer(llm, **params)

    assert (completion.text, len(completion.token_ids)) == (text, length)
    assert (completion.finish_reason, completion.stop_reason) == (finish_reason, stop_reason)


def test_chat_renders_one_conversation_or_many(llm):
    (one,) = llm.chat(HELLO, GREEDY)
    many = llm.chat([HELLO, HELLO], GREEDY, chat_template_kwargs={"shout": True})
    (custom,) = llm.chat(HELLO, GREEDY, chat_template="{{ messages[0].content }}?")

    assert one.prompt == "<bos>user: Hello<end>assistant: "
    assert generated_ids([one]) == generated_ids(llm.generate(one.prompt, GREEDY))
    assert [output.prompt for output in many] == ["<bos>!user: Hello<end>assistant: "] * 2
    assert custom.prompt == "Hello?"


def test_prefix_cache_is_reported_and_can_be_reset(llm):
    def cached():
        return llm.generate("long " * 40, GREEDY)[0].num_cached_tokens

    first, second = cached(), cached()
    llm.reset_prefix_cache()

    assert (first, second > 0, cached()) == (0, True, 0)


def test_progress_bar_counts_sequences_and_can_be_turned_off(llm, capsys):
    screen = io.StringIO()

    llm.generate(["a", "b"], SamplingParams(n=2), use_tqdm=partial(tqdm, file=screen))
    llm.generate("a", use_tqdm=False)

    assert "4/4" in screen.getvalue()
    assert "Generating" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompts", "params", "named"),
    [
        (["fine", "x" * 256], None, "Prompt 1: The prompt has 257 tokens"),
        ([[VOCAB_SIZE]], None, "out of vocabulary"),
        ([[1.5]], None, "list of integers"),
        ({"prompt_token_ids": []}, None, "empty"),
        ({"prompt": "x", "multi_modal_data": {"image": 1}}, None, "takes no image input"),
        ({}, None, "needs text"),
        (b"text", None, "not bytes"),
        (None, None, "prompts must be"),
        (["a", "b"], [GREEDY], "1 SamplingParams for 2 prompts"),
        ("a", {"temperature": 0}, "must be a SamplingParams"),
        ("a", SamplingParams(logprobs=21), "max_logprobs"),
    ],
)
def test_bad_input_is_refused_and_nothing_runs(llm, prompts, params, named):
    with pytest.raises(ValueError, match=named):
        llm.generate(prompts, params)

    assert not llm._engine.has_work


def test_ctrl_c_drops_the_batch_and_leaves_the_engine_usable(llm):
    class Interrupting(tqdm):
        def update(self):
            signal.raise_signal(signal.SIGINT)

    before = generated_ids(llm.generate("Hi", GREEDY))
    short_and_long = [SamplingParams(max_tokens=1), SamplingParams(max_tokens=200, ignore_eos=True)]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a", "b"], short_and_long, use_tqdm=Interrupting)
    finally:
        signal.signal(signal.SIGINT, handler)

    assert llm._engine.stats().slabs_held == 0
    assert generated_ids(llm.generate("Hi", GREEDY)) == before


def test_threads_may_share_an_instance(llm):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda letter: answer(llm, logit_bias=only(letter)).text, "abcd"))

    assert texts == [letter * 16 for letter in "abcd"]


def test_without_a_tokenizer_only_ids_are_served(folder, llm):
    bare = LLM(folder, skip_tokenizer_init=True, **OPTIONS)

    (output,) = bare.generate([5, 6], GREEDY)

    assert generated_ids([output]) == generated_ids(llm.generate([5, 6], GREEDY))
    assert output.outputs[0].text == ""
    with pytest.raises(ValueError, match="needs a tokenizer"):
        bare.generate("text")


def test_deleting_one_instance_frees_it_at_once_and_spares_another(folder, llm):
    other = LLM(folder, **OPTIONS)
    before = generated_ids(other.generate("Hi", GREEDY))
    runner = other._engine.runner
    memory = [weakref.ref(held) for held in (runner.pool.slabs, runner.model)]

    gc.disable()
    try:
        del other, runner
        assert [reference() for reference in memory] == [None, None]
    finally:
        gc.enable()
    assert generated_ids(llm.generate("Hi", GREEDY)) == before


@pytest.mark.gpu
def test_deleting_an_instance_gives_its_memory_back_to_the_gpu(folder):
    pool_bytes = 2**30
    before = torch.cuda.memory_reserved()
    other = LLM(folder, device="cuda", kv_cache_memory_bytes=pool_bytes, max_num_seqs=4)
    other.generate("Hi", GREEDY)

    del other

    assert torch.cuda.memory_reserved() - before < pool_bytes / 2


def test_generating_imports_no_web_framework_grammar_library_or_transformers(folder):
    script = f"""
import sys, snugllm
assert "torch" not in sys.modules
snugllm.LLM({str(folder)!r}, **{OPTIONS}).generate("Hi")
print(sorted({{"fastapi", "pydantic", "uvicorn", "transformers", "llguidance"}} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)

    assert result.stdout == "[]\n"
    assert result.stderr.count("resident_requests") == 1
