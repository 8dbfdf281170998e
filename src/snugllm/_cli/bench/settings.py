"""What each way to sample costs, as a share of greedy decoding's speed."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from snugllm._frontend.batch import run_batch
from snugllm._frontend.grammar.sources import Calls, Function, write_grammar
from snugllm._frontend.output.request_output import LocalRequest, OutputReader
from snugllm._frontend.text.markup import CALL_SYNTAXES
from snugllm.inputs import TokensPrompt
from snugllm.llm import LLM
from snugllm.outputs import RequestOutput
from snugllm.sampling_params import SamplingParams, StructuredOutputsParams

_PERSON = {
    "type": "object",
    "properties": {
        "role": {"enum": ["admin", "guest"]},
        "name": {"type": "string"},
        "age": {"type": "integer"},
    },
    "required": ["role", "name", "age"],
    "additionalProperties": False,
}
_SAMPLED: dict[str, dict[str, Any]] = {
    "top_k 64, top_p 0.95": {"top_k": 64, "top_p": 0.95},
    "top_p 0.9": {"top_p": 0.9},
    "min_p 0.05": {"min_p": 0.05},
    "top_k 1000": {"top_k": 1000},
    "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "logprobs 5": {"temperature": 0, "logprobs": 5},
}
_GREEDY = {"temperature": 0}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 99}
_JSON = {"structured_outputs": StructuredOutputsParams(json=_PEOPLE)}
_TOOL = Function("add_users", {"properties": {"users": _PEOPLE}, "required": ["users"]}, strict=True)
_FORCED_TOOL = "a forced tool"
_SLOWEST = _SAMPLED["penalties"] | {"top_p": 0.9, "logprobs": 5}
_NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "ignore_eos": True}


def measure(
    llm: LLM, vocab_size: int, all_streams: Sequence[int], input_len: int, output_len: int, runs: int
) -> Iterator[dict[str, Any]]:
    """Each setting's best run counts. Greedy runs first and last, or a slow start would flatter the rest."""
    random = np.random.default_rng(0)
    # A token is spelled out on first use. Real text soon repeats its tokens, but random weights never do.
    spellings = llm.get_tokenizer().token_bytes(skip_special_tokens=True)
    for token in range(vocab_size):
        spellings[token]

    def rate(name: str, settings: list[dict[str, Any]], tokens: int) -> float:
        token_ids = random.integers(vocab_size, size=(len(settings), input_len)).tolist()
        params = [SamplingParams(**_NEUTRAL | own, max_tokens=tokens) for own in settings]
        start = time.perf_counter()
        if name == _FORCED_TOOL:
            outputs = _call_tool(llm, token_ids, params)
        else:
            prompts = [TokensPrompt(prompt_token_ids=ids) for ids in token_ids]
            outputs = llm.generate(prompts, params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)

    for streams in all_streams:
        batches = {"greedy": [_GREEDY] * streams} | {name: [own] * streams for name, own in _SAMPLED.items()}
        if streams > 1:
            batches["all of those, mixed"] = [*_SAMPLED.values(), _GREEDY] * streams
            batches["one slow among greedy"] = [_SLOWEST, *batches["greedy"]]
        batches["JSON schema"] = [_GREEDY | _JSON] * streams
        batches["a schema for each"] = [_GREEDY | _own_schema(stream) for stream in range(streams)]
        batches[_FORCED_TOOL] = batches["greedy"]
        for name, settings in batches.items():
            rate(name, settings[:streams], min(output_len, 2))
        rates = dict.fromkeys(batches, 0.0)
        for name in [*batches] * runs + ["greedy"]:
            with _frozen_heap():
                rates[name] = max(rates[name], rate(name, batches[name][:streams], output_len))
        for name in batches:
            share = rates[name] / rates["greedy"]
            yield {
                "streams": streams,
                "setting": name,
                "tokens_per_second": rates[name],
                "share_of_greedy": share,
            }


def _own_schema(stream: int) -> dict[str, Any]:
    """It has no free text. Random weights never leave a string, and there each mask repeats the last."""
    properties = {
        f"role_{stream}": {"enum": ["admin", "guest"]},
        "active": {"type": "boolean"},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    }
    person = _PERSON | {"properties": properties, "required": list(properties)}
    return {"structured_outputs": StructuredOutputsParams(json=_PEOPLE | {"items": person})}


def _call_tool(llm: LLM, prompts: list[list[int]], all_params: list[SamplingParams]) -> list[RequestOutput]:
    """With the grammar of a server's named `tool_choice`, for which `LLM` has no argument."""
    processor, requests = llm._processor, []
    syntax = processor.markup.calls or CALL_SYNTAXES["hermes"]
    calls = Calls([_TOOL], syntax, processor.tokenizer.token_id, several=False)
    for number, (prompt, params) in enumerate(zip(prompts, all_params, strict=True)):
        choices = processor.choices(f"call-{number}", prompt, params, grammar=write_grammar(None, calls))
        llm._grammars.compile(choices)
        requests.append(LocalRequest(f"call-{number}", None, choices))
    run_batch(llm._engine, [choice for request in requests for choice in request.choices], use_tqdm=False)
    return [OutputReader(request).read() for request in requests]


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """As in the server's engine. One full collection takes as long as a short run."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
