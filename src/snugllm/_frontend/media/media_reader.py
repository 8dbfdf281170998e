"""Reads a prompt's attachments, and widens each one's placeholder to the tokens that it takes."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from snugllm._config.media import Modality, read_media_spec
from snugllm._config.media_options import requested_soft_tokens
from snugllm._config.options import EngineOptions
from snugllm._engine.media_limits import MediaLimits
from snugllm._errors import ContextLengthError, RequestError
from snugllm._frontend.media.parts import Attachment, Base64
from snugllm._frontend.media.urls import Sources, decode_base64
from snugllm._step import Media, MediaKind, TowerInputs

_DECODES_AT_ONCE = 4  # the largest image takes about 1 GiB while it is scaled down


class Prompt(NamedTuple):
    token_ids: list[int]
    media: tuple[Media, ...] = ()


class _Place(NamedTuple):
    kind: MediaKind
    start: int
    end: int


class MediaReader:
    """`attach` may take seconds, and is safe in many threads at once."""

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self._spec = read_media_spec(folder, options)
        self._sources = Sources(options.allowed_media_domains, options.allowed_local_media_path)
        self._decoding = threading.Semaphore(_DECODES_AT_ONCE)

    def load_processors(self) -> None:
        """This imports transformers and torch, so the caller picks its moment. It comes before `attach`."""
        if "image" in self._spec.modalities:
            from snugllm._frontend.media.images import ImageProcessor

            self._images = ImageProcessor(self._spec)
        if "audio" in self._spec.modalities:
            from snugllm._frontend.media.audio import AudioProcessor

            self._audio = AudioProcessor(self._spec)

    def attach(
        self,
        token_ids: list[int],
        attachments: Sequence[Attachment],
        settings: object,
        salt: object,
        limits: MediaLimits,
        max_length: int,
    ) -> Prompt:
        """`settings` are the request's `mm_processor_kwargs`, and `salt` is its `cache_salt`."""
        image_tokens = requested_soft_tokens(settings) or limits.spec.soft_tokens
        if not attachments:
            return Prompt(token_ids)
        counts = Counter(attachment.kind for attachment in attachments)
        modalities = {kind: limits.modality(kind, count) for kind, count in counts.items()}
        places = list(_places(token_ids, modalities))
        for kind, count in counts.items():
            if (found := sum(place.kind == kind for place in places)) != count:
                raise RequestError(
                    f"The prompt has {found} <|{kind}|> placeholders for {count} {kind} inputs. It needs "
                    "one for each, which in a chat only the template may write."
                )

        queues = {kind: enumerate([a.source for a in attachments if a.kind == kind], 1) for kind in counts}
        widened: list[int] = []
        media, copied = [], 0
        for kind, start, end in places:
            widened += token_ids[copied:start]
            if len(widened) >= max_length:  # which spares reading the rest
                raise ContextLengthError.beyond(max_length)
            number, source = next(queues[kind])
            try:
                tokens, inputs = self._process(kind, source, image_tokens)
            except RequestError as error:
                raise RequestError(
                    f"{kind.title()} {number}: {error}" if counts[kind] > 1 else str(error)
                ) from None
            modality, first = modalities[kind], len(widened) + 1
            media.append(Media(kind, first, first + tokens, _digest(inputs, salt), inputs))
            widened += [modality.opener, *[modality.placeholder] * tokens, modality.closer]
            copied = end
        return Prompt(widened + token_ids[copied:], tuple(media))

    def _process(self, kind: MediaKind, source: object, image_tokens: int) -> tuple[int, TowerInputs]:
        if isinstance(source, Base64):
            source = decode_base64(source.text)
        elif isinstance(source, str):
            source = self._sources.read(source)
        with self._decoding:
            return self._images(source, image_tokens) if kind == "image" else self._audio(source)


def _places(token_ids: list[int], modalities: Mapping[MediaKind, Modality]) -> Iterator[_Place]:
    """Each lone placeholder, and each run between markers, which is how transformers' processor leaves it."""
    kinds = {modality.placeholder: kind for kind, modality in modalities.items()}
    end = 0
    for start, token in enumerate(token_ids):
        if start < end or (kind := kinds.get(token)) is None:
            continue
        end = start + 1
        while end < len(token_ids) and token_ids[end] == token:
            end += 1
        markers = [*token_ids[max(start - 1, 0) : start], *token_ids[end : end + 1]]
        if markers == [modalities[kind].opener, modalities[kind].closer]:
            yield _Place(kind, start - 1, end + 1)
        else:
            yield from (_Place(kind, position, position + 1) for position in range(start, end))


def _digest(inputs: TowerInputs, salt: object) -> bytes:
    """The salt is in it because the runner keeps features by digest, and reuse shows in the timing."""
    digest = sha256(ascii([salt, *((array.dtype.str, array.shape) for array in inputs)]).encode())
    for array in inputs:
        digest.update(array.tobytes())
    return digest.digest()
