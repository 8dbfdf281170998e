"""The prompts to send, and the lengths of their answers."""

import json
import math
import random
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from snugllm._cli.bench.online.load import Load
from snugllm._errors import ConfigError
from snugllm._frontend.text.tokenizer import Tokenizer

_MOST_FITTING_ROUNDS = 32
# vLLM keeps the same part of ShareGPT, so the figures compare.
_FEWEST_TOKENS, _LONGEST_PROMPT, _LONGEST_EXCHANGE = 4, 1024, 2048


class Sample(NamedTuple):
    prompt: str
    prompt_len: int
    output_len: int


def samples(load: Load, tokenizer: Tokenizer, count: int, draws: random.Random) -> list[Sample]:
    if load.dataset_path is None:
        return list(islice(_random_samples(load, tokenizer, draws), count))
    found = list(islice(_sharegpt_samples(load, Path(load.dataset_path), tokenizer, draws), count))
    if not found:
        raise ConfigError(
            f"{load.dataset_path} has no conversation whose first two turns each have {_FEWEST_TOKENS} to "
            f"{_LONGEST_PROMPT} tokens. Name another file."
        )
    return list(islice(cycle(found), count)) if load.oversample else found


def _random_samples(load: Load, tokenizer: Tokenizer, draws: random.Random) -> Iterator[Sample]:
    def varied(length: int) -> int:
        spread = length * load.random_range_ratio
        return draws.randint(max(1, math.floor(length - spread)), math.ceil(length + spread))

    pieces = tokenizer.token_bytes(skip_special_tokens=True)
    ordinary = [token for token in range(len(tokenizer)) if pieces[token].decode(errors="ignore")]
    start_tokens = len(tokenizer.encode(""))  # which the server adds

    def text_of(ids: list[int], length: int) -> tuple[str, list[int]]:
        """Random tokens merge and split when their text is encoded again, so the length is fitted."""
        for _ in range(_MOST_FITTING_ROUNDS):
            text = tokenizer.decode((ids + draws.choices(ordinary, k=max(length - len(ids), 0)))[:length])
            text = text.replace("\ufffd", "")  # stray bytes of a character
            if len(ids := tokenizer.encode(text, add_special_tokens=False)) == length:
                break
        return text, ids

    _, prefix = text_of([], load.random_prefix_len)
    while True:
        own = max(varied(load.input_len or load.random_input_len) - start_tokens, 1)
        text, ids = text_of(prefix, len(prefix) + own)
        yield Sample(text, start_tokens + len(ids), varied(load.output_len or load.random_output_len))


def _sharegpt_samples(load: Load, path: Path, tokenizer: Tokenizer, draws: random.Random) -> Iterator[Sample]:
    exchanges = _first_exchanges(path)
    if not load.disable_shuffle:
        draws.shuffle(exchanges)
    fixed = load.output_len or load.sharegpt_output_len
    for prompt, answer in exchanges:
        asked, answered = len(tokenizer.encode(prompt)), fixed or len(tokenizer.encode(answer))
        is_long_enough = asked >= _FEWEST_TOKENS and (fixed or answered >= _FEWEST_TOKENS)
        if is_long_enough and asked <= _LONGEST_PROMPT and asked + answered <= _LONGEST_EXCHANGE:
            yield Sample(prompt, asked, answered)


def _first_exchanges(path: Path) -> list[tuple[str, str]]:
    try:
        records = json.loads(path.expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read --dataset-path: {error}. Name a JSON file.") from None
    exchanges = []
    for record in records if isinstance(records, list) else ():
        match record:
            case {"conversations": [{"value": str(prompt)}, {"value": str(answer)}, *_]}:
                exchanges.append((prompt, answer))
    if not exchanges:
        raise ConfigError(f'{path} must be a list of {{"conversations": [{{"value": TEXT}}, ...]}}.')
    return exchanges
