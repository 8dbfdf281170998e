"""Refuses the media that an engine could never run, which would otherwise wait for ever."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from snugllm._config.media import MediaSpec, Modality
from snugllm._errors import RequestError
from snugllm._kv_cache.layout import CacheLayout
from snugllm._step import Media, MediaKind


@dataclass(frozen=True)
class MediaLimits:
    spec: MediaSpec = field(default_factory=MediaSpec)
    chunk_tokens: int = 0
    layout: CacheLayout = field(default_factory=lambda: CacheLayout((), 0))
    slabs: int = 0  # that requests can hold

    def modality(self, kind: MediaKind, count: int) -> Modality:
        """Raises RequestError unless a prompt may have `count` of this kind."""
        if (modality := self.spec.modalities.get(kind)) is None:
            remedy = self.spec.refusals.get(kind, "Its model has no such input. Send text only.")
            raise RequestError(f"This engine takes no {kind} input. {remedy}")
        if count > modality.most:
            raise RequestError(
                f"The prompt has {count} {kind} inputs, and the limit is {modality.most}. "
                "Send fewer, or raise limit_mm_per_prompt."
            )
        return modality

    def check(self, media: Sequence[Media]) -> None:
        for item in media:
            if not self.modality(item.kind, sum(other.kind == item.kind for other in media)).whole:
                continue
            problem = f"An {item.kind} input of {item.length} tokens must run in one step, and"
            remedy = "Lower max_soft_tokens" if item.kind == "image" else "Shorten it"
            if item.length > self.chunk_tokens:
                raise RequestError(
                    f"{problem} max_num_batched_tokens is {self.chunk_tokens}. {remedy}, or raise that."
                )
            if self.layout.slabs_for_chunk(item.start, item.end) > self.slabs:
                raise RequestError(
                    f"{problem} the KV cache cannot hold it with the {item.start} tokens before it. "
                    f"{remedy}, shorten the prompt, or raise kv_cache_memory_bytes."
                )
