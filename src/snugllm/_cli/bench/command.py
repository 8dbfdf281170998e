"""Measure a running server, the engine's latency or throughput, its sampling, or its kernels."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugllm._cli.bench.online.load import Load
from snugllm._cli.flags import add_engine_flags, add_option_flags, read_engine_flags
from snugllm._cli.parsing import flag, size
from snugllm._config import hub
from snugllm._config.cache_formats import FORMAT_CHOICES
from snugllm._config.declaration import checked, declared
from snugllm._config.model.reader import read_spec
from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError

if TYPE_CHECKING:
    from snugllm.llm import LLM

_KERNEL_FORMATS = [
    "bfloat16",
    "int8_per_token_head",
    "fp8_per_token_head",
    "int4_per_token_head",
    "int4_recent_int8",
    "int3_recent_int8",
]
_WEIGHTS = ["w4a16", "fp8", "bfloat16"]
_ROWS = [1, 5, 16, 40, 64, 128, 256, 2048]


def add_flags(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", title="benchmarks", required=True)
    latency = benchmarks.add_parser("latency", help="the time that one batch takes, over several runs")
    _add_count(latency, ["--batch-size"], 8, "requests in the batch", dest="requests")
    _add_count(latency, ["--num-iters"], 30, "timed runs")
    latency.add_argument(
        "--num-iters-warmup", type=size, default=10, metavar="N", help="runs before (default: 10)"
    )
    throughput = benchmarks.add_parser("throughput", help="tokens per second, with all requests sent at once")
    _add_count(throughput, ["--num-prompts"], 1000, "requests", dest="requests")
    throughput.add_argument("--dataset-name", choices=["random"], help="prompts are always random tokens")
    for engine, input_len in (latency, 32), (throughput, 1024):
        _add_count(engine, ["--input-len", "--random-input-len"], input_len, "tokens in each prompt")
        _add_count(engine, ["--output-len", "--random-output-len"], 128, "tokens in each answer")
        _add_count(engine, ["--n"], 1, "answers to each prompt")
        engine.add_argument("--temperature", type=float, default=1.0, help="0 is greedy (default: 1)")
        engine.add_argument(
            "--disable-detokenize",
            dest="skip_tokenizer_init",
            action="store_true",
            help="make no text of the answers",
        )
        add_engine_flags(engine)

    settings = benchmarks.add_parser("settings", help="each way to sample, as a share of greedy's speed")
    settings.add_argument(
        "--streams", nargs="+", type=_positive, default=[1, 64, 256], metavar="N", help="(default: 1 64 256)"
    )
    _add_count(settings, ["--input-len"], 32, "tokens in each prompt")
    _add_count(settings, ["--output-len"], 128, "tokens in each answer")
    _add_count(settings, ["--num-iters"], 1, "runs of each setting, of which the best counts")
    add_engine_flags(settings)

    kernels = benchmarks.add_parser("kernels", help="attention on Gemma 4's and Phi-3's shapes; needs a GPU")
    kernels.add_argument(
        "--kv-cache-dtype", nargs="+", choices=FORMAT_CHOICES, default=_KERNEL_FORMATS, metavar="FORMAT",
        help=f"(default: {' '.join(_KERNEL_FORMATS)})",
    )  # fmt: skip
    add_option_flags(kernels, "engine", EngineOptions, ["compact_kv_rows"])
    matmul = benchmarks.add_parser("matmul", help="the products of a layer of Gemma 4 31B; needs a GPU")
    matmul.add_argument("--weights", nargs="+", choices=_WEIGHTS, default=_WEIGHTS, help="(default: all)")
    matmul.add_argument(
        "--rows", nargs="+", type=_positive, default=_ROWS, metavar="N",
        help=f"(default: {' '.join(map(str, _ROWS))})",
    )  # fmt: skip
    serve = benchmarks.add_parser("serve", help="a running server's speed, as its clients see it")
    add_option_flags(serve, "load", Load)
    for benchmark in latency, throughput, settings, kernels, matmul, serve:
        benchmark.add_argument("--json", action="store_true", help="print JSON in place of the table")
        benchmark.add_argument(
            "--output-json", type=Path, metavar="FILE", help="also write the JSON to a file"
        )


def run(flags: dict[str, Any]) -> int:
    benchmark, as_json, file = (
        flags.pop("benchmark"),
        flags.pop("json", False),
        flags.pop("output_json", None),
    )
    if file is not None and (file.is_dir() or not file.parent.is_dir()):
        raise ConfigError(f"--output-json cannot write {str(file)!r}. Name a file in a folder that exists.")
    if benchmark == "kernels":
        report = _kernels(flags["kv_cache_dtype"], flags.get("compact_kv_rows", True))
    elif benchmark == "matmul":
        report = _matmul(flags["weights"], flags["rows"])
    elif benchmark == "serve":
        from snugllm._cli.bench.online.traffic import measure

        report = measure(Load(**checked(declared(Load), flags, flag)))
    elif benchmark == "settings":
        report = _settings(flags)
    else:
        report = _engine(benchmark, flags)
    if file is not None:
        file.write_text(json.dumps(report, indent=2) + "\n")
    print(json.dumps(report, indent=2) if as_json else "\n".join(_table(report)))
    return 0


def _positive(given: str) -> int:
    if (count := size(given)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return count


def _add_count(
    parser: argparse.ArgumentParser, names: list[str], default: int, text: str, **settings: Any
) -> None:
    parser.add_argument(
        *names, type=_positive, default=default, metavar="N", help=f"{text} (default: {default})", **settings
    )


def _engine(benchmark: str, flags: dict[str, Any]) -> dict[str, Any]:
    from snugllm._cli.bench import engine

    work = engine.Workload(*map(flags.pop, ("requests", "input_len", "output_len", "n", "temperature")))
    if not 0 <= work.temperature < float("inf"):
        raise ConfigError("--temperature must be 0 or more.")
    runs = [flags.pop(name) for name in ("num_iters_warmup", "num_iters") if name in flags]
    flags.pop("dataset_name", None)
    dummy = flags.get("load_format") == "dummy"
    llm, vocab_size, report = _start({"skip_tokenizer_init": dummy} | flags, work.input_len + work.output_len)
    watch = engine.Stopwatch(llm, vocab_size)
    figures = engine.latency(watch, work, *runs) if benchmark == "latency" else engine.throughput(watch, work)
    return report | asdict(work) | figures


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    from snugllm._cli.bench import settings

    streams, input_len, output_len, runs = map(flags.pop, ("streams", "input_len", "output_len", "num_iters"))
    llm, vocab_size, report = _start({"max_num_seqs": max(streams)} | flags, input_len + output_len)
    return report | {
        "settings": list(settings.measure(llm, vocab_size, streams, input_len, output_len, runs))
    }


def _start(flags: dict[str, Any], length: int) -> tuple["LLM", int, dict[str, Any]]:
    """An engine for requests of this length, the size of its vocabulary, and the start of a report."""
    from snugllm.llm import LLM

    flags = {"max_model_len": length, "disable_log_stats": True} | flags
    options = read_engine_flags(dict(flags))
    if (options.fixed_model_len or length) < length:
        raise ConfigError(
            f"A prompt and its answer take {length} tokens. Raise --max-model-len, or shorten them."
        )
    folder = hub.fetch(options.model, options.revision, what="config", download_dir=options.download_dir)
    llm = LLM(options.model, **{name: flags[name] for name in flags.keys() - {"model", "model_flag"}})
    report = {"model": options.model, "kv_cache_dtype": options.kv_cache_dtype}
    return llm, read_spec(folder, None).vocab_size, report


def _gpu_name(benchmark: str) -> str:
    import torch

    if not torch.cuda.is_available():
        raise ConfigError(
            f"`bench {benchmark}` needs a CUDA GPU. On a CPU, use `bench latency` or `bench throughput`."
        )
    return torch.cuda.get_device_name()


def _matmul(weights: list[str], rows: list[int]) -> dict[str, Any]:
    name = _gpu_name("matmul")
    from snugllm._cli.bench import matmul

    return {"card": name, "products": list(matmul.measure(weights, rows))}


def _kernels(formats: list[str], compact: bool) -> dict[str, Any]:
    name = _gpu_name("kernels")
    from snugllm._cli.bench import kernels

    bandwidth = kernels.copy_bandwidth()
    return {
        "card": name,
        "copy_terabytes_per_s": bandwidth / 1e12,
        "cases": list(kernels.measure(formats, compact, bandwidth)),
    }


def _table(report: dict[str, Any]) -> Iterator[str]:
    for name, value in report.items():
        if name == "percentiles":
            yield from (f"{f'latency_p{rank}':<31}{seconds:.4f}" for rank, seconds in value.items())
        elif name == "cases":
            yield from ("", f"{'case':<31}{'format':<21}{'microseconds':>12}  rate")
            yield from map(_kernel_line, value)
        elif name == "products":
            yield from ("", f"{'weights':<10}{'rows':>6}{'microseconds':>14}{'TFLOP/s':>9}")
            yield from map("{weights:<10}{rows:>6}{microseconds:>14.1f}{teraflops:>9.0f}".format_map, value)
        elif name == "settings":
            yield from ("", f"{'streams':>7}  {'setting':<24}{'tokens/s':>10}  share of greedy")
            line = "{streams:>7}  {setting:<24}{tokens_per_second:>10.0f}  {share_of_greedy:.0%}"
            yield from map(line.format_map, value)
        elif value is not None and not isinstance(value, list):
            yield f"{name:<31}{value:.6g}" if isinstance(value, float) else f"{name:<31}{value}"


def _kernel_line(record: dict[str, Any]) -> str:
    if "teraflops" in record:
        rate = f"{record['teraflops']:.0f} TFLOP/s"
    else:
        rate = f"{record['terabytes_per_s']:.2f} TB/s, {record['share_of_copy']:.0%} of a copy"
    return f"{record['case']:<31}{record['format']:<21}{record['microseconds']:>12.1f}  {rate}"
