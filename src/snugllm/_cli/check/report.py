"""The figures of a check, the recommendation that follows from them, and the table that shows both."""

from dataclasses import dataclass

from snugllm._cli.check.recall import DEPTHS
from snugllm._kv_cache.capacity import format_bytes

MAX_MEAN_KL = 0.01
_SIMILAR_SIZE = 1.1  # among formats this close in size, the more exact one is the better


@dataclass(frozen=True)
class Accuracy:
    """Against the unquantized cache, over every position. A figure that is not finite is None."""

    mean_kl: float | None
    p99_kl: float | None
    same_top_token: float
    perplexity: float | None
    recalled: list[bool]  # by depth; empty where the model's context is too short to ask


@dataclass(frozen=True)
class Result:
    kv_cache_dtype: str
    flags: str
    accuracy: Accuracy
    bytes_per_request: int
    resident_requests: int


@dataclass(frozen=True)
class Report:
    model: str
    text: str
    tokens: int
    window: int
    recall_tokens: int
    max_model_len: int
    kv_cache_memory_bytes: int
    results: list[Result]  # the unquantized cache comes first

    @property
    def recommended(self) -> Result:
        """The smallest format that is close enough, and forgets nothing that the unquantized one recalls."""
        baseline, *others = self.results
        passing = [baseline] + [result for result in others if _passes(result.accuracy, baseline.accuracy)]
        smallest = min(result.bytes_per_request for result in passing)
        similar = [result for result in passing if result.bytes_per_request <= smallest * _SIMILAR_SIZE]
        return min(similar, key=lambda result: result.accuracy.mean_kl or 0.0)

    def describe(self) -> list[str]:
        width = max(len("kv_cache_dtype"), *(len(result.kv_cache_dtype) for result in self.results))
        row = f"{{:<{width}}}  {{:>8}}  {{:>8}}  {{:>8}}  {{:>10}}  {{:>6}}  {{:>8}}".format
        lines = [
            f"{self.model}: {self.tokens:,} tokens of {self.text}, in windows of up to {self.window:,}",
            "",
            row("kv_cache_dtype", "mean KL", "p99 KL", "same top", "perplexity", "recall", "requests"),
        ]
        for result in self.results:
            found = result.accuracy
            figures = _figure(found.mean_kl, 6), _figure(found.p99_kl, 5), f"{found.same_top_token:.1%}"
            recall = "".join("+" if recalled else "-" for recalled in found.recalled) or "n/a"
            requests = f"{result.resident_requests:,}"
            lines.append(row(result.kv_cache_dtype, *figures, _figure(found.perplexity, 3), recall, requests))
        return [*lines, "", *self._legend(), "", *self._advice()]

    def _legend(self) -> list[str]:
        depths = ", ".join(f"{depth:.0%}" for depth in DEPTHS)
        return [
            f"recall: + for each fact found, at {depths} of {self.recall_tokens:,} tokens."
            if self.recall_tokens
            else "recall: not measured, since the context is too short for the questions.",
            f"requests: how many of {self.max_model_len:,} tokens fit at once in "
            f"{format_bytes(self.kv_cache_memory_bytes)}.",
        ]

    def _advice(self) -> list[str]:
        best, rule = self.recommended, f"a mean KL of at most {MAX_MEAN_KL} and no loss of recall"
        if best is self.results[0]:
            return [f"Recommended: {best.flags}", f"No smaller format here has {rule}."]
        return [f"Recommended: {best.flags}", f"Of the formats with {rule}, none is much smaller."]


def _passes(found: Accuracy, baseline: Accuracy) -> bool:
    remembers = all(
        ours or not theirs for ours, theirs in zip(found.recalled, baseline.recalled, strict=True)
    )
    return found.mean_kl is not None and found.mean_kl <= MAX_MEAN_KL and remembers


def _figure(value: float | None, decimals: int) -> str:
    if value is None:
        return "overflow"
    return f"{value:.{decimals}f}" if value < 1e5 else f"{value:.2e}"
