"""Ordinary files decode to what a person sees or hears, and bad ones get an error."""

import io
import struct
import wave
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from support.media_models import PATCH, RATE, encoded, picture

from snugllm._config.media import MediaSpec, Modality
from snugllm._errors import RequestError
from snugllm._frontend.media.audio import open_sound
from snugllm._frontend.media.images import ImageProcessor, on_white, open_image

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)


def halves(left=RED, right=BLUE, mode="RGB"):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def with_clear_colour():
    image = halves(0, 1, "P")
    image.putpalette([*RED, *BLUE])
    return encoded(image, transparency=1)


SIXTEEN_BITS = np.asarray(halves(60, 180, "L")).astype(np.uint16) * 257
FILES = {
    "jpeg": (encoded(halves(), "JPEG"), RED, BLUE),
    "upside-down jpeg": (encoded(halves(BLUE, RED), "JPEG", exif=exif(3)), RED, BLUE),
    "sideways jpeg": (encoded(halves().rotate(90, expand=True), "JPEG", exif=exif(6)), RED, BLUE),
    "damaged exif": (encoded(halves(), exif=b"Exif\0\0nonsense"), RED, BLUE),
    "cmyk": (encoded(halves().convert("CMYK"), "JPEG"), RED, BLUE),
    "alpha": (encoded(halves((*RED, 255), (0, 0, 0, 0), "RGBA")), RED, WHITE),
    "grey alpha": (encoded(halves((60, 255), (0, 0), "LA")), 60, WHITE),
    "palette": (encoded(halves().quantize(2)), RED, BLUE),
    "clear palette": (with_clear_colour(), RED, WHITE),
    "grey": (encoded(halves(60, 180, "L")), 60, 180),
    "16-bit grey": (encoded(Image.fromarray(SIXTEEN_BITS)), 60, 180),
    "webp": (encoded(halves(), "WEBP"), RED, BLUE),
    "animation": (encoded(halves(), "GIF", save_all=True, append_images=[halves(BLUE, RED)]), RED, BLUE),
    "array": (np.asarray(halves()), RED, BLUE),
    "tensor": (torch.tensor(np.asarray(halves())).permute(2, 0, 1), RED, BLUE),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_image(name):
    source, left, right = FILES[name]
    pixels = np.asarray(on_white(open_image(source))).astype(int)
    assert pixels.shape == (32, 64, 3)
    assert abs(pixels[16, 8] - left).max() < 8 and abs(pixels[16, 56] - right).max() < 8


def png_claiming(width, height):
    data = bytearray(encoded(halves()))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("size", [(9000, 9000), (60_000, 60_000), (2**26, 1)])
def test_pixels_are_counted_before_decoding(size, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(RequestError, match="more than 67,108,864 pixels"):
        open_image(png_claiming(*size))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not an image"),
        (b"<svg></svg>", "not an image"),
        (encoded(halves(), "EPS"), "not an image"),
        (encoded(picture())[:300], "damaged"),
        (Image.new("RGB", (0, 0)), "no pixels"),
        (np.zeros((4, 4, 3)), "uint8"),
        (7, "unlike this int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image(source, cause):
    with pytest.raises(RequestError, match=cause):
        open_image(source)


def processor(unified):
    modality = Modality(0, 1, 2, {"patch_size": PATCH}, 1, False, False)
    return ImageProcessor(MediaSpec({"image": modality}, unified=unified))


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (50, 3), (3, 50), (9000, 1), (1, 9000)])
def test_an_image_of_any_shape_keeps_its_colour(size, unified):
    tokens, (patches, places) = processor(unified)(Image.new("RGB", size, RED), 70)
    assert 0 < tokens <= 70 and patches.size == tokens * 9 * PATCH**2 * 3 and places.min() == 0
    assert patches.dtype == np.uint8 and (patches.reshape(-1, 3) == RED).all()


def test_the_unified_patches_are_those_of_its_own_processor():
    pytest.importorskip("torchvision")
    from transformers import Gemma4UnifiedImageProcessor

    image = picture(size=(120, 84))  # which neither has to resize
    theirs = Gemma4UnifiedImageProcessor(patch_size=PATCH, max_soft_tokens=70)(image)
    _, (patches, places) = processor(unified=True)(image, 70)
    np.testing.assert_allclose(patches / 255, theirs["pixel_values"][0], atol=1e-6)
    np.testing.assert_array_equal(places, theirs["image_position_ids"][0])


def tone(rate, seconds=0.5, pitch=440):
    return 0.4 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


def wav(rate, *channels):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(channels), 2, rate, 0, "NONE", ""))
        writer.writeframes((np.column_stack(channels) * 2**15).astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100, 48_000, 192_000])
def test_a_stereo_wav_at_any_rate(rate):
    inaudible = tone(rate, pitch=10_000) * (rate > 20_000)  # it must vanish, and not fold down
    samples = open_sound(wav(rate, 2 * tone(rate), inaudible), RATE)
    assert samples.dtype == np.float32 and len(samples) == RATE // 2
    assert abs(samples - tone(RATE))[400:-400].max() < 2e-3


@pytest.mark.parametrize("form", ["FLAC", "MP3", "OGG"])
def test_compressed_audio(form):
    file = io.BytesIO()
    pytest.importorskip("soundfile").write(file, tone(44_100, 1), 44_100, format=form)
    assert abs(np.fft.rfft(open_sound(file.getvalue(), RATE), RATE)).argmax() == 440


def test_flac_from_a_pipe_is_refused_for_what_it_lacks():
    file = io.BytesIO()
    pytest.importorskip("soundfile").write(file, tone(RATE), RATE, format="FLAC")
    file.getbuffer()[22:26] = bytes(4)  # the count of samples, which an encoder goes back to write
    with pytest.raises(RequestError, match="does not state its length"):
        open_sound(file.getvalue(), RATE)


@pytest.mark.parametrize(
    "source",
    [
        tone(RATE),
        (np.stack([tone(RATE)] * 2), RATE),
        (np.column_stack([tone(RATE)] * 2), RATE),
        ((tone(RATE) * 2**15).astype(np.int16), float(RATE)),
        (torch.tensor(tone(RATE)), np.int64(RATE)),
    ],
)
def test_samples_as_libraries_give_them(source):
    np.testing.assert_allclose(open_sound(source, RATE), tone(RATE), atol=1e-4)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not audio"),
        (wav(RATE, tone(RATE))[:30], "not audio"),
        (wav(RATE, np.zeros(0)), "shorter than"),
        (wav(100, np.zeros(3100)), "lasts 31.00 seconds"),
        (wav(10**9, np.zeros(9)), "rate is"),
        (np.zeros(0), "shorter than"),
        (np.zeros((RATE, 0)), "shorter than"),
        (np.full(RATE, np.nan), "NaN"),
        (np.full(RATE, 3e38), "huge"),
        ((tone(RATE), 0), "rate is"),
        (7, "unlike this int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio(source, cause):
    with pytest.raises(RequestError, match=cause):
        open_sound(source, RATE)
