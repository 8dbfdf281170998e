"""`speculative_config`, under vLLM's names, and the plan that follows from it."""

import logging
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, cast

from snugllm._config import hub
from snugllm._config.declaration import Options, declared, option
from snugllm._config.model.drafter import quantized_at_load, read_drafter_spec
from snugllm._config.model.spec import ModelSpec
from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)

MOST_DRAFTS = 8
_MOST_REQUESTS = 64  # in a step with drafts. Past this the GPU is busy anyway, and drafts only cost
_USUAL_LOOKUP = 2, 5
_MOST_HISTORY = 2**16
_ALIASES = {"ngram_gpu": "ngram", "[ngram]": "ngram", "gemma4_mtp": "mtp"}
_NGRAM_MODELS = "ngram", "[ngram]"  # vLLM takes these in place of the method
_UNNEEDED = "has no effect"


def _method_name(method: Any) -> str:
    name = _ALIASES.get(str(method), str(method))
    if name not in ("mtp", "ngram"):
        raise ConfigError(
            f"The speculative method {name!r:.40} is not supported. Use mtp with Gemma 4's own drafter "
            '(the model whose name ends in "-assistant"), or ngram, which suits any model.'
        )
    return name


@dataclass(frozen=True)
class SpeculativeConfig(Options):
    method: str | None = option(None, "mtp or ngram; mtp where a model is given", settle=_method_name)
    model: str | None = option(None, "the drafter's folder, GGUF file or hub name")
    revision: str | None = option(None, "the drafter's branch, tag or commit")
    quantization: str | None = option(
        None, "by default, int8 for the larger drafters on a GPU", choices=("int8", "fp8", "none")
    )
    num_speculative_tokens: int = option(4, "the most drafts for a request in one step", least=1)
    num_speculative_tokens_per_batch_size: list[Any] | None = option(
        None, "rows of (first batch size, last, drafts), in place of the engine's own choice"
    )
    prompt_lookup_min: int | None = option(None, "the shortest run that ngram matches", least=1, most=64)
    prompt_lookup_max: int | None = option(None, "the longest run that ngram matches", least=1, most=64)
    rejection_sample_method: str = option(
        "standard",
        "synthetic accepts drafts at a stated rate, for benchmarks, and gives wrong text",
        choices=("standard", "block", "synthetic"),
    )
    synthetic_acceptance_length: float | None = option(None, "the mean tokens a step", least=1)
    synthetic_acceptance_rates: list[Any] | None = option(
        None, "for each i, the chance that the first i drafts are all accepted"
    )
    draft_sample_method: str = option("greedy", "drafts are greedy", choices=("greedy", "probabilistic"))
    # The drafter follows its target in all of these.
    attention_backend: str | None = option(None, _UNNEEDED)
    disable_padded_drafter_batch: bool | None = option(None, _UNNEEDED)
    draft_tensor_parallel_size: int | None = option(None, _UNNEEDED)
    enforce_eager: bool | None = option(None, _UNNEEDED)
    max_model_len: int | None = option(None, _UNNEEDED)
    moe_backend: str | None = option(None, _UNNEEDED)
    use_local_argmax_reduction: bool | None = option(None, _UNNEEDED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method is None and self.model in _NGRAM_MODELS:
            object.__setattr__(self, "method", "ngram")
        if self.method != "ngram" and self.model is None:
            raise ConfigError(
                'speculative_config needs "model": a drafter, such as google/gemma-4-31B-it-assistant. '
                'To use none, give {"method": "ngram"}.'
            )
        if self.lookup[0] > self.lookup[1]:
            raise ConfigError("speculative_config.prompt_lookup_min must not be above prompt_lookup_max.")
        self.schedule(), self.synthetic_rates()

    @property
    def drafter(self) -> str | None:
        return None if self.method == "ngram" else self.model

    @property
    def lookup(self) -> tuple[int, int]:
        """As in vLLM, either length stands in for the other."""
        least, most = self.prompt_lookup_min, self.prompt_lookup_max
        return least or most or _USUAL_LOOKUP[0], most or least or _USUAL_LOOKUP[1]

    def schedule(self) -> tuple[tuple[int, int], ...]:
        """Pairs of a batch size and the drafts from there on. A row's count also holds in a gap after it."""
        rows = self.num_speculative_tokens_per_batch_size
        if rows is None:
            return ()
        if all(isinstance(row, list | tuple) and [*map(type, row)] == [int] * 3 for row in rows):
            rows = sorted(map(tuple, rows))
            sound = all(first <= last and drafts >= 0 for first, last, drafts in rows)
            if sound and rows and rows[0][0] == 1 and all(a[1] < b[0] for a, b in pairwise(rows)):
                most = min(self.num_speculative_tokens, MOST_DRAFTS)
                return tuple((first, min(drafts, most)) for first, _, drafts in rows)
        raise ConfigError(
            "speculative_config.num_speculative_tokens_per_batch_size must be rows of (first batch size, "
            "last, drafts) that start at 1 and do not overlap, such as [[1, 8, 4], [9, 256, 0]]."
        )

    def synthetic_rates(self) -> tuple[float, ...]:
        """As in vLLM, a mean length is met with the least variance: 2.5 gives (1, 0.5, 0, ...)."""
        count, length = self.num_speculative_tokens, self.synthetic_acceptance_length
        rates = self.synthetic_acceptance_rates
        if (length is not None) + (rates is not None) != (self.rejection_sample_method == "synthetic"):
            raise ConfigError(
                'In speculative_config, rejection_sample_method "synthetic" goes with exactly one of '
                "synthetic_acceptance_length and synthetic_acceptance_rates."
            )
        if length is not None:
            if length > (most := 1 + min(count, MOST_DRAFTS)):
                raise ConfigError(f"speculative_config.synthetic_acceptance_length must be {most} or less.")
            return tuple(min(max(length - 1 - draft, 0.0), 1.0) for draft in range(min(count, MOST_DRAFTS)))
        if rates is None:
            return ()
        numbers = all(type(rate) in (int, float) for rate in rates)
        if not numbers or len(rates) != count or not all(a >= b for a, b in pairwise([1, *rates, 0])):
            raise ConfigError(
                f"speculative_config.synthetic_acceptance_rates must be {count} numbers from 0 to 1, "
                "none above the one before it."
            )
        return tuple(map(float, rates))

    def unneeded(self) -> list[str]:
        """The settings that were given, and change nothing."""
        unused = [name for name, setting in declared(type(self)).items() if setting.help == _UNNEEDED]
        unused += ["revision", "quantization"] if self.drafter is None else []
        unused += ["model"] if self.model not in (self.drafter, *_NGRAM_MODELS) else []
        unused += [] if self.drafter is None else ["prompt_lookup_min", "prompt_lookup_max"]
        given = [name for name in unused if getattr(self, name) is not None]
        given += ["draft_sample_method"] * (self.draft_sample_method != "greedy")
        return given + ["rejection_sample_method"] * (self.rejection_sample_method == "block")


@dataclass(frozen=True)
class Speculation:
    """How steps draft."""

    most_requests: dict[int, int]  # by each number of drafts that a step may have
    schedule: tuple[tuple[int, int], ...] = ()  # as above. With none, the engine chooses
    drafter: ModelSpec | None = None  # with none, n-grams
    lookup: tuple[int, int] = _USUAL_LOOKUP
    synthetic_rates: tuple[float, ...] = ()

    def history_tokens(self, max_model_len: int) -> int:
        """How far back n-grams are looked up."""
        return min(max_model_len + MOST_DRAFTS + self.lookup[1], _MOST_HISTORY)

    def requests_by_drafts(self, seqs: int, tokens: int) -> dict[int, int]:
        """`most_requests`, within a step's limits."""
        limits = {k: min(requests, seqs, tokens // (1 + k)) for k, requests in self.most_requests.items()}
        return {k: requests for k, requests in limits.items() if requests}


def plan_speculation(
    config: SpeculativeConfig,
    target: ModelSpec,
    on_gpu: bool,
    download_dir: str | None = None,
    outline_dir: Path | None = None,
) -> Speculation:
    """Refuses a drafter that does not fit its target, from its config alone."""
    if unneeded := config.unneeded():
        logger.info("In speculative_config, these have no effect: %s", ", ".join(unneeded))
    most = min(config.num_speculative_tokens, MOST_DRAFTS)
    if most < config.num_speculative_tokens:
        logger.info("A step checks at most %d drafts for a request, as later ones are seldom right.", most)
    if rates := config.synthetic_rates():
        logger.warning("Drafts are accepted at a synthetic rate, so all text is wrong. Use it to benchmark.")

    drafter = None
    if config.drafter is not None:
        drafter = read_drafter_spec(fetch_drafter(config, "config", download_dir, outline_dir), target)
        if drafter.quantization:
            if config.quantization:
                logger.info("speculative_config.quantization has no effect on a quantized or GGUF drafter.")
        elif config.quantization != "none" and (on_gpu or config.quantization):
            drafter = quantized_at_load(drafter, cast(Literal["int8", "fp8"] | None, config.quantization))

    # Each count takes graphs of its own, so there are few. A stated mean length holds for the full count.
    counts = {most} if config.synthetic_acceptance_length else {most, max(most // 2, 1)}
    most_requests = dict.fromkeys(sorted(counts), _MOST_REQUESTS)
    if schedule := config.schedule():
        ends = [first - 1 for first, _ in schedule[1:]] + [2**31]
        most_requests = {drafts: end for (_, drafts), end in zip(schedule, ends, strict=True) if drafts}
    return Speculation(most_requests, schedule, drafter, config.lookup, rates)


def fetch_drafter(
    config: SpeculativeConfig, what: hub.Part, download_dir: str | None, outline_dir: Path | None = None
) -> Path:
    assert config.drafter is not None
    return hub.fetch(
        config.drafter,
        config.revision,
        what=what,
        download_dir=download_dir,
        role="drafter",
        outline_dir=outline_dir,
    )
