"""The flags of `vllm bench serve`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any
from urllib.parse import urlsplit

from snugllm._cli.parsing import flag
from snugllm._config.declaration import Options, option
from snugllm._errors import ConfigError

METRICS = ("ttft", "tpot", "itl", "e2el")
_SAMPLING = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
]


@dataclass(frozen=True)
class Load(Options):
    # The server
    base_url: str | None = option(None, "the server, in place of --host and --port")
    host: str = option("127.0.0.1", "the server's address")
    port: int = option(8000, "its port", least=1, most=65535)
    backend: str = option("openai", "completions, or chats", choices=("openai", "vllm", "openai-chat"))
    endpoint: str | None = option(None, "the route, by default the backend's usual one", metavar="PATH")
    header: Sequence[str] = option((), "further HTTP headers", metavar="KEY=VALUE", secret=True)
    insecure: bool = option(False, "do not check the server's certificate")
    ready_check_timeout_sec: float = option(0.0, "how long to wait for the server to come up", least=0)
    model: str | None = option(None, "a folder or hub name, by default that of the server's first model")
    served_model_name: str | None = option(None, "what the server calls the model, if not --model")
    lora_modules: Sequence[str] = option((), "adapters, of which each request draws one", metavar="NAME")
    tokenizer: str | None = option(None, "a folder or hub name, if not --model")
    trust_remote_code: bool = option(False, "no effect: a model's own code never runs")

    # The prompts
    dataset_name: str = option("random", "where prompts come from", choices=("random", "sharegpt"))
    dataset_path: str | None = option(None, "a JSON file in ShareGPT's format", metavar="FILE")
    num_prompts: int = option(1000, "requests to send", least=1)
    random_input_len: int = option(1024, "tokens in a random prompt", least=1)
    random_output_len: int = option(128, "tokens in its answer", least=1)
    random_range_ratio: float = option(0.0, "the share by which both lengths vary", least=0, most=0.999)
    random_prefix_len: int = option(0, "further tokens, with which all prompts begin", least=0)
    sharegpt_output_len: int | None = option(
        None, "tokens in an answer, if not as many as in the file", least=1
    )
    input_len: int | None = option(None, "the same as --random-input-len", least=1)
    output_len: int | None = option(None, "tokens in an answer, for either dataset", least=1)
    oversample: bool = option(True, "repeat the prompts of a file that has too few")
    disable_shuffle: bool = option(False, "keep the file's order")
    seed: int = option(0, "for the prompts and their times", least=0)

    # The traffic
    request_rate: float = option(inf, "requests a second; inf sends all at once", least=1e-6)
    burstiness: float = option(1.0, "1 is a Poisson process, less is burstier, inf is even", least=1e-6)
    max_concurrency: int | None = option(None, "the most open requests", least=1)
    num_warmups: int = option(0, "requests before those that are timed", least=0)

    # What each request asks. The server's defaults hold for the rest.
    ignore_eos: bool = option(False, "run answers to their full length, as random ones always do")
    temperature: float | None = option(None, "0 is greedy")
    top_p: float | None = option(None, "sent as it is")
    top_k: int | None = option(None, "sent as it is")
    min_p: float | None = option(None, "sent as it is")
    frequency_penalty: float | None = option(None, "sent as it is")
    presence_penalty: float | None = option(None, "sent as it is")
    repetition_penalty: float | None = option(None, "sent as it is")
    logprobs: int | None = option(None, "alternatives to ask for with each token", least=0)
    extra_body: Mapping[str, Any] = option({}, "further fields of each request")

    # The report
    percentile_metrics: str = option("ttft,tpot,itl", f"any of {','.join(METRICS)}", metavar="LIST")
    metric_percentiles: str = option("99", "such as 50,90,99.9", metavar="LIST")
    goodput: Sequence[str] = option((), "the most milliseconds of ttft, tpot or e2el", metavar="METRIC:MS")
    label: str | None = option(None, "for the report, and its file's name")
    metadata: Sequence[str] = option((), "further keys for the report", metavar="KEY=VALUE")
    save_result: bool = option(False, "write the report to a JSON file")
    append_result: bool = option(False, "add it to that file as a line")
    save_detailed: bool = option(False, "keep each request's times, text and error in it")
    result_dir: str = option(".", "the file's folder", metavar="FOLDER")
    result_filename: str | None = option(None, "the file's name", metavar="FILE")
    disable_tqdm: bool = option(False, "show no progress bar")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.dataset_name == "sharegpt") != (self.dataset_path is not None):
            raise ConfigError(
                "--dataset-name sharegpt and --dataset-path go together. Give both, or neither."
            )
        # Each of these refuses a bad value, which should not wait for the end of the run.
        _ = (
            self.url,
            self.metrics,
            self.percentiles,
            self.bounds,
            self.pairs("header"),
            self.pairs("metadata"),
        )

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        url = (self.base_url or f"http://{host}:{self.port}").rstrip("/")
        try:
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return url
        except ValueError:
            pass
        raise ConfigError(f"--base-url must be like http://127.0.0.1:8000, not {url!r}.")

    @property
    def is_chat(self) -> bool:
        return self.backend == "openai-chat" or (self.endpoint or "").endswith("/chat/completions")

    @property
    def route(self) -> str:
        return self.endpoint or ("/v1/chat/completions" if self.is_chat else "/v1/completions")

    @property
    def fields(self) -> dict[str, Any]:
        """Those that every request has."""
        fields = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        if self.logprobs is not None:
            as_chat = {"logprobs": True, "top_logprobs": self.logprobs}
            fields |= as_chat if self.is_chat else {"logprobs": self.logprobs}
        if self.ignore_eos or self.dataset_name == "random":
            fields["ignore_eos"] = True
        return {"stream": True, "stream_options": {"include_usage": True}, **fields, **self.extra_body}

    @property
    def metrics(self) -> list[str]:
        if not set(names := self.percentile_metrics.replace(",", " ").split()) <= set(METRICS):
            raise ConfigError(f"--percentile-metrics takes any of {','.join(METRICS)}.")
        return names

    @property
    def percentiles(self) -> list[float]:
        return [_number("metric_percentiles", word, 100) for word in self.metric_percentiles.split(",")]

    @property
    def bounds(self) -> dict[str, float]:
        """In seconds: what a request must stay within, to count as goodput."""
        if not (bounds := self.pairs("goodput", ":")).keys() <= {"ttft", "tpot", "e2el"}:
            raise ConfigError("--goodput bounds ttft, tpot and e2el, as in ttft:500.")
        return {name: _number("goodput", word, inf) / 1000 for name, word in bounds.items()}

    def pairs(self, name: str, sign: str = "=") -> dict[str, str]:
        pairs = [word.partition(sign) for word in getattr(self, name)]
        if not all(key.strip() and found and f"{key}{value}".isprintable() for key, found, value in pairs):
            raise ConfigError(f"{flag(name)} takes pairs like KEY{sign}VALUE.")
        return {key.strip(): value.strip() for key, _, value in pairs}


def _number(name: str, word: str, most: float) -> float:
    try:
        if 0 <= float(word) <= most:
            return float(word)
    except ValueError:
        pass
    raise ConfigError(f"{flag(name)} takes numbers from 0 to {most}, not {word!r}.")
