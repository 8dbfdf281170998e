"""A reply's events, where one step brings several tokens of a sequence."""

import pickle
from itertools import groupby

import numpy as np
import pytest
from support.toy import END, EOS, ids_of, save_toy_tokenizer

from snugllm import SamplingParams
from snugllm._engine.messages import EngineOutput, EngineRequest
from snugllm._frontend.output.events import Finish, Text, Thought, Usage
from snugllm._frontend.output.reply import Reply
from snugllm._frontend.output.reply_parser import ReplyFormat
from snugllm._frontend.output.request_output import LocalRequest, OutputReader
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._frontend.text.markup import THOUGHT_SYNTAXES
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._step import Logprobs, Sampling
from snugllm.outputs import Logprob

PROMPT = ids_of("Hi")
PAST_THE_END = ids_of("never said")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_toy_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder)


def step(token_ids):
    """Each token's logprob is minus its id."""
    column = np.array(token_ids)[:, None]
    return EngineOutput(
        "r", token_ids, Logprobs(column, -column.astype(np.float32), np.ones(len(column), int))
    )


def merged(events):
    for kind, group in groupby(events, type):
        alike = list(group)
        yield alike[0] if kind is Finish else kind("".join(event.text for event in alike))


@pytest.mark.parametrize("width", [2, 3, 5, 64])
@pytest.mark.parametrize(
    ("kept", "settings", "expected"),
    [
        ([*ids_of("abcd"), EOS], {}, [Text("abcd"), Finish("stop", None, False)]),
        ([*ids_of("abcd"), END], {}, [Text("abcd"), Finish("stop", END, False)]),
        (ids_of("abé!?"), {"stop": "!?"}, [Text("abé"), Finish("stop", "!?", False)]),
        (ids_of("a!b!"), {"stop": "!", "min_tokens": 2}, [Text("a!b"), Finish("stop", "!", False)]),
        (ids_of("abcdefg"), {"max_tokens": 7}, [Text("abcdefg"), Finish("length", None, False)]),
        (
            [*ids_of("<think>Hm.</think>Yes"), EOS],
            {},
            [Thought("Hm."), Text("Yes"), Finish("stop", None, False)],
        ),
    ],
)
def test_the_end_may_fall_anywhere_in_a_step(tokenizer, width, kept, settings, expected):
    params = SamplingParams(**{"max_tokens": 99, "logprobs": 0, **settings})
    request = EngineRequest("r", PROMPT, params.max_tokens, Sampling(stop_token_ids=frozenset({EOS, END})))
    sequence = SequenceOutput(request, params, tokenizer, EOS, ReplyFormat(THOUGHT_SYNTAXES["qwen3"]))
    reply = Reply([sequence], 1)
    offered, events, scored = kept + PAST_THE_END, [], []

    for start in range(0, len(kept), width):
        output = step(offered[start : start + width])
        if start + width == len(kept) and "stop" not in settings:  # the engine judges a step's last token
            output.finish_reason = expected[-1].reason
        must_abort = sequence.absorb(output)
        events += reply.events(0)
        scored += sequence.take_logprobs()

    assert list(merged(events)) == expected
    assert must_abort == (output.finish_reason is None)
    assert sequence.token_ids == kept
    assert [(token, row[token].logprob) for token, row in scored] == [(token, -token) for token in kept]
    assert reply.usage() == Usage(len(PROMPT), 0, len(kept))


def test_logprobs_that_are_made_on_reading_are_a_plain_list(tokenizer):
    request = EngineRequest("r", PROMPT, 99, Sampling())
    sequence = SequenceOutput(request, SamplingParams(stop="c", logprobs=0), tokenizer, plain_eos=EOS)
    sequence.absorb(step(ids_of("abcd")))
    expected = [{i: Logprob(-i, 1, letter)} for i, letter in zip(ids_of("abc"), "abc", strict=True)]

    (output,) = OutputReader(LocalRequest("r", None, [sequence])).read().outputs

    assert pickle.loads(pickle.dumps(output)).logprobs == output.logprobs == expected
    assert type(output.logprobs) is list and output.cumulative_logprob == -sum(ids_of("abc"))


def test_a_stop_string_outranks_a_later_end_in_the_same_step(tokenizer):
    request = EngineRequest("r", PROMPT, 99, Sampling(stop_token_ids=frozenset({EOS})))
    sequence = SequenceOutput(request, SamplingParams(stop="b"), tokenizer, plain_eos=EOS)

    must_abort = sequence.absorb(EngineOutput("r", [*ids_of("abc"), EOS], finish_reason="stop"))

    assert Reply([sequence], 1).events(0) == [Text("a"), Finish("stop", "b", False)]
    assert (sequence.token_ids, must_abort) == (ids_of("ab"), False)
