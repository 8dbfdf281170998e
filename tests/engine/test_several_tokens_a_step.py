"""Steps that check drafts must give the tokens of steps that do not, however good the drafts are."""

import random
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from support.engines import assert_like_the_oracle, engine_options, generate
from support.fake_runner import RandomDraftCounts
from support.graphs import give_graphs
from support.random_models import WINDOW, random_tokens

from snugllm._engine.engine import Engine
from snugllm._engine.messages import EngineRequest
from snugllm._runner import torch_runner
from snugllm._step import NO_DRAFT, Sampling

PROMPTS = [random_tokens(length, seed=length) for length in (1, 9, WINDOW - 3, 2 * WINDOW)]


class Cheat:
    """Knows the answers, and spoils one draft in five."""

    def __init__(self):
        self.answers, self._texts, self._random = {}, {}, random.Random(0)

    def admit(self, arrival):
        prompt = arrival.token_ids[: arrival.prompt_length].tolist()
        self._texts[arrival.slot] = prompt + self.answers.get(tuple(prompt), [])

    def remember(self, slots, token_ids, counts, hidden):
        assert len(hidden) == len(slots)

    def propose(self, batch, count):
        drafts = []
        for slot, position in zip(batch.slots.tolist(), batch.positions.tolist(), strict=True):
            right = [*self._texts.get(slot, [])[position + 1 :], *[NO_DRAFT] * count][:count]
            drafts.append([token if self._random.random() < 0.8 else 7 for token in right])
        return torch.tensor(drafts, dtype=torch.int32)


@pytest.fixture(scope="module", params=["eager", "padded"])
def engine(dense, request):
    options = engine_options(dense.folder, "cpu", speculative_config={"method": "ngram"})
    cheating = patch.object(torch_runner, "load_drafter", return_value=Cheat())
    with cheating, closing(Engine(options, overlap=True)) as engine:
        if request.param == "padded":
            give_graphs(engine.runner)
        yield engine


def use_drafts(engine, counts):
    engine._scheduler._drafts = RandomDraftCounts(counts)


def outputs_of(engine, sampling):
    for index, prompt in enumerate(PROMPTS):
        engine.add(EngineRequest(str(index), prompt, 24, sampling))
    outputs = [[] for _ in PROMPTS]
    while engine.has_work:
        for output in engine.step():
            outputs[int(output.request_id)].append(output.token_ids)
    return [[token for step in own for token in step] for own in outputs], sum(map(len, outputs))


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(temperature=1, top_k=20, seed=1),
        Sampling(temperature=1, top_p=0.9, frequency_penalty=1, repetition_penalty=1.3, seed=2),
        Sampling(temperature=1, min_tokens=11, stop_token_ids=frozenset(range(0, 256, 5)), seed=3),
    ],
    ids=["greedy", "top_k", "penalties", "min_tokens"],
)
def test_the_tokens_are_those_of_one_token_a_step(engine, sampling):
    use_drafts(engine, ())
    expected, steps = outputs_of(engine, sampling)
    engine.runner.drafter.answers = dict(zip(map(tuple, PROMPTS), expected, strict=True))
    use_drafts(engine, (2, 4))
    found, fewer_steps = outputs_of(engine, sampling)
    assert found == expected
    assert fewer_steps < 0.7 * steps


def test_logprobs_are_the_oracles(engine, dense):
    use_drafts(engine, ())
    engine.runner.drafter.answers = {tuple(a.prompt): a.tokens for a in generate(engine, PROMPTS, 20)}
    use_drafts(engine, (2, 4))
    assert_like_the_oracle(generate(engine, PROMPTS, 20), dense.oracle, "cpu")
