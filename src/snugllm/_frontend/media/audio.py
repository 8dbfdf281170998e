"""Decodes a sound to mono at the model's rate, and has transformers cut it into frames."""

import io
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import Gemma4AudioFeatureExtractor, Gemma4UnifiedAudioFeatureExtractor

from snugllm._config.media import INSTALL, MAX_AUDIO_SECONDS, MediaSpec
from snugllm._errors import RequestError
from snugllm._step import TowerInputs

MAX_SAMPLES = 2**25  # of all channels together
_MAX_RATE = 768_000
_LOUDEST = 2.0**31  # some programs write floats at the scale of their integers
_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's
_SHORTEST_SECONDS = 0.04  # one token
_TOWER_FRAMES_PER_TOKEN = 4

Samples = NDArray[np.float32]


class AudioProcessor:
    def __init__(self, spec: MediaSpec) -> None:
        extractor = Gemma4UnifiedAudioFeatureExtractor if spec.unified else Gemma4AudioFeatureExtractor
        self._extractor: Any = extractor(**spec.extractor)
        self._frames_per_token = 1 if spec.unified else _TOWER_FRAMES_PER_TOKEN
        self.rate: int = self._extractor.sampling_rate

    def __call__(self, source: object) -> tuple[int, TowerInputs]:
        """The sound's token count, and its frames with a mask of those that are not padding."""
        batch = self._extractor([open_sound(source, self.rate)], return_tensors="np")
        frames, mask = batch["input_features"][0], batch["input_features_mask"][0]
        return int(mask[:: self._frames_per_token].sum()), (frames, mask)


def open_sound(source: object, rate: int) -> Samples:
    """Mono samples, from a file's bytes, from (samples, their rate), or from samples at `rate`."""
    try:
        samples, own_rate = _decode(source) if isinstance(source, bytes) else _given(source, rate)
        if not (np.abs(samples) <= _LOUDEST).all():
            raise RequestError("The audio has samples that are NaN, infinite or huge. Keep them within 1.")
        if not samples.size or len(samples) < _SHORTEST_SECONDS * own_rate:
            raise RequestError(f"The audio is shorter than {_SHORTEST_SECONDS} seconds. Send a longer one.")
        mono: Samples = samples.mean(axis=1)
        if own_rate != rate:
            import soxr

            mono = soxr.resample(mono, own_rate, rate)
        return mono[: MAX_AUDIO_SECONDS * rate]  # resampling may round up
    except ImportError as error:
        raise RequestError(f"This audio needs the library {error.name}: run {INSTALL}.") from None


def _decode(data: bytes) -> tuple[Samples, float]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if file.frames == _UNKNOWN_LENGTH:
                raise RequestError("The audio does not state its length. Encode it to a file, not a pipe.")
            _check_size(file.frames, file.channels, file.samplerate)
            return file.read(file.frames, dtype="float32", always_2d=True), file.samplerate
    except soundfile.SoundFileError:
        raise RequestError("The file is not audio, or is damaged. Send WAV, FLAC, MP3 or Ogg.") from None


def _given(source: Any, rate: float) -> tuple[Samples, float]:
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Real):
        source, rate = source[0], float(source[1])
    samples = np.asarray(source) if hasattr(source, "__array__") else np.empty(())
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fi":
        raise RequestError(
            "Audio must be (an array of samples, their rate), a file's bytes or a URL, "
            f"unlike this {type(source).__name__}."
        )
    samples = np.atleast_2d(samples)
    if 0 < len(samples) < samples.shape[1]:  # libraries disagree on which axis holds the channels
        samples = samples.T
    _check_size(len(samples), samples.shape[1], rate)
    full_scale = 1 if samples.dtype.kind == "f" else 2.0 ** (8 * samples.itemsize - 1)
    return (samples / full_scale).astype(np.float32), rate


def _check_size(frames: int, channels: int, rate: float) -> None:
    if not 1 <= rate <= _MAX_RATE:
        raise RequestError(f"The audio's rate is {rate} Hz. Resample it to 16,000 Hz.")
    if frames > MAX_AUDIO_SECONDS * rate:
        raise RequestError(
            f"The audio lasts {frames / rate:.2f} seconds, and the model takes {MAX_AUDIO_SECONDS}. "
            "Send it as several parts."
        )
    if frames * channels > MAX_SAMPLES:
        raise RequestError(f"The audio has over {MAX_SAMPLES:,} samples. Send it in mono at 16,000 Hz.")
