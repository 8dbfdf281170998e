"""Decodes an image as a viewer would show it, and has transformers cut it into patches."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

from snugllm._config.media import MediaSpec
from snugllm._errors import RequestError
from snugllm._step import TowerInputs

MAX_PIXELS = 2**26  # 8,192 squared, which is above a 50-megapixel photograph
MAX_SIDE = 65_535  # scaling takes memory by the side too
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow knows others, some by running programs
_TOO_LARGE = f"The image has more than {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} along a side. Scale it down."


class ImageProcessor:
    def __init__(self, spec: MediaSpec) -> None:
        # The unified model's own processor needs torchvision. It merges patches into these same squares.
        self._patch, self._pooling = spec.patch_geometry()
        # Pixels stay bytes until they reach the device, which makes a waiting request a quarter the size.
        self._processor = Gemma4ImageProcessorPil(
            patch_size=self._patch, pooling_kernel_size=self._pooling, do_resize=False, do_rescale=False
        )

    def __call__(self, source: object, soft_tokens: int) -> tuple[int, TowerInputs]:
        """The image's token count, and its patches with their places."""
        image, patches = open_image(source), soft_tokens * self._pooling**2
        # The processor would scale it alike, but only after full-size copies that hold up every other thread.
        size = get_aspect_ratio_preserving_size(
            image.height, image.width, self._patch, patches, self._pooling
        )
        image = on_white(image.resize(size[::-1], self._processor.resample))
        batch = self._processor(image, max_soft_tokens=soft_tokens)
        tokens = int(batch["num_soft_tokens_per_image"][0])
        real = slice(tokens * self._pooling**2)  # the rest is padding
        return tokens, (batch["pixel_values"][0, real], batch["image_position_ids"][0, real])


def open_image(source: object) -> Image.Image:
    """An upright RGB or RGBA image, from a file's bytes, a Pillow image or an array of bytes."""
    try:
        image = _undecoded(source)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise RequestError(_TOO_LARGE)
        if not image.width * image.height:
            raise RequestError("The image has no pixels. Send another.")
        image.load()
        with suppress(Exception):  # damaged metadata is common, and viewers show the picture all the same
            image = ImageOps.exif_transpose(image)
        return _in_true_colour(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise RequestError(f"The file is not an image. Send one of: {', '.join(_FORMATS)}.") from None
    except Exception as error:  # each decoder has errors of its own
        raise RequestError(f"The image is damaged ({str(error)!r:.100}). Send a whole file.") from None


def on_white(image: Image.Image) -> Image.Image:
    """Merely dropping alpha would turn black ink on a clear ground into a black sheet."""
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _undecoded(source: object) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    if hasattr(source, "__array__") and (pixels := np.asarray(source)).dtype == np.uint8:
        if pixels.ndim == 3 and pixels.shape[2] > 4 and len(pixels) == 3:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.shape[2:] in ((), (3,), (4,)) and pixels.ndim > 1:
            return Image.fromarray(pixels)
    raise RequestError(
        "An image must be a Pillow image, a uint8 array of [height, width, 3], a file's bytes or a URL, "
        f"unlike this {type(source).__name__}."
    )


def _in_true_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # converting would clip all but the darkest greys to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)
