"""`AsyncLLM` streams what `LLM` returns, and a request that is left frees its place."""

import asyncio
import gc
import threading
from contextlib import aclosing
from dataclasses import replace

import pytest
from support.toy import only

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from snugllm._errors import EngineError, UnavailableError
from snugllm.engine.arg_utils import AsyncEngineArgs
from snugllm.sampling_params import RequestOutputKind
from snugllm.v1.engine.async_llm import AsyncLLM

SMALL = {"device": "cpu", "kv_cache_memory_bytes": 2**22, "enable_prefix_caching": False}
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(toy_model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=toy_model, **SMALL))
    yield engine
    engine.shutdown()


async def collect(engine, params, request_id="r", prompt="Hi"):
    return [output async for output in engine.generate(prompt, params, request_id)]


async def slabs_held(engine):
    """Once the engine has obeyed all earlier commands, and finished any step in flight."""
    await collect(engine, SamplingParams(max_tokens=1), "probe")
    return engine._engine.stats().slabs_held


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(n=2, seed=1, max_tokens=12, logprobs=1, prompt_logprobs=0, ignore_eos=True),
        SamplingParams(seed=1, max_tokens=60, logit_bias=only("ab"), stop="bb"),
        SamplingParams(seed=1, structured_outputs=StructuredOutputsParams(choice=["yes", "no"])),
    ],
)
def test_each_kind_of_output_adds_up_to_what_llm_returns(engine, toy_model, params):
    async def all_kinds():
        runs = (collect(engine, replace(params, output_kind=kind), kind.name) for kind in RequestOutputKind)
        return await asyncio.gather(*runs)

    (wanted,) = LLM(toy_model, **SMALL).generate("Hi", params, use_tqdm=False)
    growing, deltas, (final,) = asyncio.run(all_kinds())

    assert (final.request_id, final.prompt) == ("FINAL_ONLY", "Hi")
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]
    assert sum(output.prompt_logprobs is not None for output in deltas) == (
        params.prompt_logprobs is not None
    )
    for index, whole in enumerate(wanted.outputs):
        parts = [part for output in deltas for part in output.outputs if part.index == index]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert all(whole.text.startswith(output.outputs[index].text) for output in growing)
        for last in parts[-1], growing[-1].outputs[index], final.outputs[index]:
            assert (last.finish_reason, last.stop_reason) == (whole.finish_reason, whole.stop_reason)
            assert last.cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=1e-3)
        assert growing[-1].outputs[index].token_ids == final.outputs[index].token_ids == whole.token_ids


def test_an_aborted_stream_ends_and_the_others_go_on(engine):
    async def run():
        other = asyncio.create_task(collect(engine, SamplingParams(max_tokens=20, ignore_eos=True), "other"))
        async for output in engine.generate("Hi", ENDLESS, "mine"):  # noqa: B007
            await engine.abort(["mine", "unknown"])
        return output, (await other)[-1], await slabs_held(engine)

    mine, other, held = asyncio.run(run())

    assert (mine.finished, mine.outputs[0].finish_reason) == (True, "abort")
    assert (len(other.outputs[0].token_ids), held) == (20, 0)


@pytest.mark.parametrize("way", ["close", "cancel", "abort before it runs"])
def test_a_stream_that_is_left_frees_the_cache(engine, way):
    async def run():
        if way == "close":
            async with aclosing(engine.generate("Hi", ENDLESS, "r")) as outputs:
                await anext(outputs)
        elif way == "cancel":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(collect(engine, ENDLESS), 0.02)
        else:
            task = asyncio.create_task(collect(engine, ENDLESS))
            await asyncio.sleep(0)
            await engine.abort("r")
            assert (await task)[-1].outputs[0].finish_reason == "abort"
        return await slabs_held(engine)

    assert asyncio.run(run()) == 0
    assert engine.get_num_unfinished_requests() == 0


def test_a_bad_request_raises_and_harms_no_other(engine):
    async def run():
        good = collect(engine, SamplingParams(max_tokens=5, ignore_eos=True))
        bad = (
            collect(engine, ENDLESS),
            collect(engine, ENDLESS, "ids", [10**9]),
            collect(engine, {}, "params"),
        )
        return await asyncio.gather(good, *bad, return_exceptions=True)

    good, *errors = asyncio.run(run())

    assert len(good[-1].outputs[0].token_ids) == 5
    assert all(isinstance(error, ValueError) for error in errors)
    assert "still open" in str(errors[0])


@pytest.mark.parametrize("error", [EngineError, UnavailableError])
def test_open_and_later_streams_raise_once_the_engine_stops(toy_model, error):
    engine = AsyncLLM(toy_model, **SMALL)

    async def run():
        with pytest.raises(error):
            async for _ in engine.generate("Hi", ENDLESS, "r"):
                if error is EngineError:
                    engine._engine.step = lambda: 1 / 0
                else:
                    engine.shutdown()
        for later in collect(engine, ENDLESS), engine.check_health():
            with pytest.raises(error):
                await later

    asyncio.run(run())
    assert engine.errored


def test_deleting_it_ends_its_thread(toy_model):
    before = set(threading.enumerate())
    AsyncLLM(toy_model, **SMALL)
    gc.collect()

    assert not [thread for thread in set(threading.enumerate()) - before if "snugllm" in thread.name]


def test_the_arguments_read_back_and_are_checked():
    arguments = AsyncEngineArgs("./absent", seed=3)
    arguments.max_num_seqs = 0

    assert (arguments.seed, arguments.dtype) == (3, "auto")
    with pytest.raises(ValueError, match="max_num_seqs"):
        AsyncLLM.from_engine_args(arguments)
