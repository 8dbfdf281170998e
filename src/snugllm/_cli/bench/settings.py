"""What each way to sample costs, as a share of greedy decoding's speed."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from snugllm.inputs import TokensPrompt
from snugllm.llm import LLM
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
_JSON = {
    "structured_outputs": StructuredOutputsParams(json={"type": "array", "items": _PERSON, "minItems": 99})
}
_SLOWEST = _SAMPLED["penalties"] | {"top_p": 0.9, "logprobs": 5}
_NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "ignore_eos": True}


def measure(
    llm: LLM, vocab_size: int, all_streams: Sequence[int], input_len: int, output_len: int
) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    # A token is spelled out on first use. Real text soon repeats its tokens, but random weights never do.
    spellings = llm.get_tokenizer().token_bytes(skip_special_tokens=True)
    for token in range(vocab_size):
        spellings[token]

    def rate(settings: list[dict[str, Any]], tokens: int) -> float:
        token_ids = random.integers(vocab_size, size=(len(settings), input_len)).tolist()
        params = [SamplingParams(**_NEUTRAL | own, max_tokens=tokens) for own in settings]
        start = time.perf_counter()
        outputs = llm.generate(
            [TokensPrompt(prompt_token_ids=ids) for ids in token_ids], params, use_tqdm=False
        )
        return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)

    for streams in all_streams:
        batches = {"greedy": [_GREEDY] * streams} | {name: [own] * streams for name, own in _SAMPLED.items()}
        if streams > 1:
            batches["all of those, mixed"] = [*_SAMPLED.values(), _GREEDY] * streams
            batches["one slow among greedy"] = [_SLOWEST, *batches["greedy"]]
        batches["JSON schema"] = [_GREEDY | _JSON] * streams
        rates = {}
        for name, settings in batches.items():
            rate(settings[:streams], min(output_len, 2))
            with _frozen_heap():
                rates[name] = rate(settings[:streams], output_len)
            share = rates[name] / rates["greedy"]
            yield {
                "streams": streams,
                "setting": name,
                "tokens_per_second": rates[name],
                "share_of_greedy": share,
            }


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """As in the server's engine. One full collection takes as long as a short run."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
