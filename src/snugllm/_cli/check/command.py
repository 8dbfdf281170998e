"""Measure what each cache format costs this model in accuracy, and recommend one."""

import argparse
import json
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from snugllm._cli.check.recall import DEPTHS, make_quiz
from snugllm._cli.check.report import Report, Result
from snugllm._cli.check.texts import SAMPLE, read_documents, sequences_of
from snugllm._cli.flags import FORMAT_FLAGS, add_engine_flags, read_engine_flags
from snugllm._cli.parsing import size
from snugllm._config import hub
from snugllm._config.cache_formats import FORMATS
from snugllm._config.format_mix import FormatMix, kind_mixes, single_mixes
from snugllm._config.model.reader import read_spec
from snugllm._config.options import EngineOptions, resolve_formats, resolve_max_model_len
from snugllm._engine.startup import plan_setup
from snugllm._errors import ConfigError
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._kv_cache.capacity import capacity
from snugllm._kv_cache.layout import plan_layout
from snugllm._runner.protocol import RunnerSetup

_WINDOW, _SHORTEST_WINDOW = 512, 8
_TOKENS = 4096
_RECALL_TOKENS = 2048  # at least: twice Gemma 4's sliding window
_BUDGET_BYTES = 16 * 2**30
_NO_LIMIT = 2**60  # the budget only counts requests: the meter sizes its own pools

_ENGINE_FLAGS = (
    *FORMAT_FLAGS,
    "kv_cache_memory_bytes",
    "max_model_len",
    "compact_kv_rows",
    "dtype",
    "quantization",
    "device",
    "attention_backend",
    "load_format",
    "tokenizer",
    "revision",
    "download_dir",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="plain text, or JSON Lines of chats (default: a built-in text)",
    )
    parser.add_argument(
        "--window", type=size, metavar="N", help=f"the most tokens in one sequence (default: {_WINDOW})"
    )
    parser.add_argument(
        "--tokens", type=size, metavar="N", help=f"the most to measure (default: {_TOKENS}, or one window)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    add_engine_flags(parser, _ENGINE_FLAGS)


def run(flags: dict[str, Any]) -> int:
    as_json, path = flags.pop("json", False), flags.pop("text", SAMPLE)
    window, tokens = flags.pop("window", None), flags.pop("tokens", None)
    one_format = any(name in flags for name in FORMAT_FLAGS)
    options = read_engine_flags(flags)
    for name, value in ("--window", window), ("--tokens", tokens):
        if value is not None and value < _SHORTEST_WINDOW:
            raise ConfigError(f"{name} must be at least {_SHORTEST_WINDOW}, not {value}.")
    if options.max_model_len == "auto":
        raise ConfigError("A check needs a fixed length. Give --max-model-len a number, or leave it out.")
    report = _check(options, path, window, tokens, one_format)
    print(json.dumps(_as_json(report), indent=2) if as_json else "\n".join(report.describe()))
    return 0


def _check(
    options: EngineOptions, path: Path, window: int | None, tokens: int | None, one_format: bool
) -> Report:
    documents = read_documents(path)
    folder = hub.fetch(options.model, options.revision, what="config", download_dir=options.download_dir)
    spec = read_spec(folder, options.fixed_model_len, options.quantization)
    length = resolve_max_model_len(options, spec)
    if window and window > length:
        raise ConfigError(f"--window {window} is longer than a request may be. Use {length} or less.")
    window = window or min(_WINDOW, length)
    tokenizer = _tokenizer(options)
    sequences = sequences_of(documents, tokenizer, window, tokens or max(_TOKENS, window))
    quiz = make_quiz(tokenizer, sequences, min(max(window, _RECALL_TOKENS), length))
    if max(map(max, [*sequences, quiz.token_ids] if quiz else sequences)) >= spec.vocab_size:
        raise ConfigError("The tokenizer gives ids that the model lacks. Use the model's own tokenizer.")

    setup = plan_setup(
        replace(options, runtime="torch", kv_cache_memory_bytes=_NO_LIMIT, language_model_only=True)
    )
    mixes = [resolve_formats(options, spec)] if one_format else _usual_mixes(setup)
    layouts = {
        plan_layout(spec, mix.of_layers(spec, setup.dtype), options.compact_kv_rows): mix
        for mix in [FormatMix(setup.dtype if setup.dtype != "float32" else "auto"), *mixes]
    }

    from snugllm._cli.check.measure import Meter

    budget, results = options.kv_cache_memory_bytes or _BUDGET_BYTES, []
    with (
        closing(Meter(replace(setup, layout=next(iter(layouts))), sequences, quiz)) as meter,
        tqdm(total=len(layouts) * meter.tokens_per_layout, unit=" tokens", leave=False) as progress,
    ):
        for layout, mix in layouts.items():
            progress.set_description(layout.format_name)
            accuracy = meter.measure(layout, progress.update)
            room = capacity(layout, layout.slabs_in(budget), length)
            results.append(
                Result(
                    layout.format_name, mix.flags, accuracy, room.bytes_per_request, room.resident_requests
                )
            )
    return Report(
        model=options.model,
        text="the built-in text" if path is SAMPLE else str(path),
        tokens=sum(map(len, sequences)),
        window=window,
        recall_tokens=len(quiz.token_ids) if quiz else 0,
        max_model_len=length,
        kv_cache_memory_bytes=budget,
        results=results,
    )


def _tokenizer(options: EngineOptions) -> Tokenizer:
    return Tokenizer(
        hub.fetch(*options.tokenizer_source, what="tokenizer", download_dir=options.download_dir)
    )


def _usual_mixes(setup: RunnerSetup) -> list[FormatMix]:
    """Every format that is smaller than the model's dtype, from the largest down."""
    bits = {mix: FORMATS[mix.default].bits for mix in single_mixes(setup.spec) if mix.default in FORMATS}
    larger = [mix for mix in bits if 8 <= bits[mix] < FORMATS[setup.dtype].bits]
    return [*larger, *kind_mixes(setup.spec), *(mix for mix in bits if bits[mix] < 8)]


def _as_json(report: Report) -> dict[str, Any]:
    fields = asdict(report)
    formats = {result["kv_cache_dtype"]: result.pop("accuracy") | result for result in fields.pop("results")}
    return fields | {
        "recall_depths": DEPTHS,
        "formats": formats,
        "recommended": report.recommended.kv_cache_dtype,
    }
