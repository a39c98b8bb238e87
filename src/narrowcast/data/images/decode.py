"""Opens and resizes one image."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from narrowcast.data.files import File
from narrowcast.data.images.plan import ImagePlan
from narrowcast.data.images.sizing import Size
from narrowcast.errors import DataError, LimitError
from narrowcast.files import sniff

MOST_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
"""Whatever a file's name says, no other decoder sees it."""
_LETTERBOX_GREY = 114


def check_image(file: File) -> None:
    """Read no more than the header."""
    with warnings.catch_warnings(action="ignore"), _opened(file):
        pass


def decode_image(file: File, plan: ImagePlan) -> NDArray[Any]:
    """[height, width, channels] bytes, upright and at their final size but for padding."""
    with _opened(file) as stored:
        image = _flatten(ImageOps.exif_transpose(stored)).convert(
            "L" if plan.channels == 1 else "RGB"
        )
    height, width = plan.sizing.rounded(_resized((image.height, image.width), plan))
    _check_pixels(height * width, f"{file.name}, once resized,")
    method = Image.Resampling[(plan.options.interpolation or "bilinear").upper()]
    image = image.resize((width, height), method)
    if plan.size is not None and plan.size != (height, width):
        fill = (_LETTERBOX_GREY if plan.options.letterbox else 0,) * plan.channels
        canvas = Image.new(image.mode, plan.size[::-1], fill)
        canvas.paste(image, (-((width - canvas.width) // 2), -((height - canvas.height) // 2)))
        image = canvas
    padded = plan.sizing.padded((image.height, image.width))
    _check_pixels(padded[0] * padded[1], f"{file.name}, once padded,")
    if image.height > padded[0] or image.width > padded[1]:
        raise DataError(
            f"{file.name} is {image.height}x{image.width} once resized, which is over the "
            f"pad_size of {padded[0]}x{padded[1]}: correct that setting, or give --resize"
        )
    return np.asarray(image).reshape(image.height, image.width, plan.channels)


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    head = sniff.read_head(file.path, file.name, DataError)
    try:
        with Image.open(file.path, formats=_FORMATS) as image:
            _check_pixels(image.width * image.height, file.name)
            yield image
    except UnidentifiedImageError:
        kind = sniff.looks_like(head)
        found = f"; it looks like {kind}" if kind not in (None, sniff.IMAGE) else ""
        raise DataError(
            f"{file.name} is not a readable image{found}: remove or replace it"
        ) from None
    except Image.DecompressionBombError:
        raise LimitError(f"{file.name} has over {MOST_PIXELS:,} pixels: shrink it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DataError(f"{file.name} is damaged ({error}): remove or replace it") from None


def _check_pixels(count: int, name: str) -> None:
    if count > MOST_PIXELS:
        raise LimitError(f"{name} has {count:,} pixels, over {MOST_PIXELS:,}: shrink it")


def _flatten(image: Image.Image) -> Image.Image:
    """Eight bits a channel, and white where the image is transparent."""
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floats of unknown range")
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _scaled(size: Size, ratio: float) -> Size:
    return max(round(size[0] * ratio), 1), max(round(size[1] * ratio), 1)


def _resized(own: Size, plan: ImagePlan) -> tuple[float, float]:
    options = plan.options
    if plan.size is not None and (
        options.letterbox or (options.resize, options.crop) == (None, None)
    ):
        ratios = [final / side for final, side in zip(plan.size, own, strict=True)]
        return _scaled(own, min(ratios) if options.letterbox else max(ratios))
    if options.resize is not None and not isinstance(options.resize, int):
        return plan.sizing.fitted(own, options.resize)
    # Rounding down, in whole numbers, is what torchvision and transformers do.
    wanted, side = options.resize or min(own), min(own)
    if options.max_side is not None and max(own) * wanted > options.max_side * side:
        return _scaled(own, options.max_side / max(own))
    return max(own[0] * wanted // side, 1), max(own[1] * wanted // side, 1)
