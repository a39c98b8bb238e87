"""Opens one image."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, JpegImagePlugin, UnidentifiedImageError

from narrowcast.data.files import File
from narrowcast.errors import DataError, LimitError
from narrowcast.errors.wording import quoted
from narrowcast.files import sniff

MOST_PIXELS = 80_000_000
_MOST_PHOTO_PIXELS, _PHOTO_SCALE = 256_000_000, 4
"""A JPEG file can be decoded at a fraction of its size, so a phone's largest photos fit."""
_SHRUNK = "shrunk"
_SENSOR_BITS = (8, 10, 12)
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
"""Whatever a file's name says, no other decoder sees it."""
_OVERSHOOT = 0.2
"""Resampling takes float pixels beyond black and white, by up to this share of the range."""


class Bits(NamedTuple):
    """White is `2**bits - 1` in a dataset's images of these kinds."""

    integers: int
    floats: int


def survey_images(files: Sequence[File]) -> tuple[Bits, list[str]]:
    """Check each header. Return the scale of the 16-bit and float images, and notes."""
    shrunk, paged, grey, coloured, peak = [], [], [], [], 0
    floats: dict[str, tuple[float, float]] = {}
    for file in files:
        with warnings.catch_warnings(action="ignore"), _opened(file) as image:
            if image.info.get(_SHRUNK):
                shrunk.append(file.name)
            if getattr(image, "is_animated", False):
                paged.append(file.name)
            is_settled = peak >= 2 ** max(_SENSOR_BITS)
            if image.mode == "F":
                floats[file.name] = np.asarray(image).min(), np.asarray(image).max()
            elif image.mode.startswith("I"):
                grey.append(file.name)
                peak = peak if is_settled else max(peak, int(np.asarray(image).max()))
            elif not is_settled and any(re.search(";16[BLN]", str(t.args)) for t in image.tile):
                coloured.append(file.name)  # Pillow keeps only their upper bytes
                peak = max(peak, int(np.asarray(image.convert("RGB")).max()) << 8)
    bits = next((each for each in _SENSOR_BITS if peak < 2**each), 16)
    if coloured and bits < 16:
        raise DataError(
            f"{coloured[0]} has 16-bit colours that use at most 12 bits, so it would be read as "
            "nearly black: save the images with 8 bits, or give arrays"
        )
    white = 2 ** (float_bits := _float_bits(floats)) - 1
    remarks = {
        f"Going by their brightest pixel, {2**bits - 1:,} is white in 16-bit images": grey,
        f"Going by their brightest pixel, {white:,} is white in float images": list(floats),
        f"Photos of over {MOST_PIXELS:,} pixels were read at 1/{_PHOTO_SCALE} of each side": shrunk,
        "Of images with several frames, only the first was read": paged,
    }
    notes = [f"{remark}: {quoted(names)}." for remark, names in remarks.items() if names]
    return Bits(bits, float_bits), notes


def _float_bits(spans: Mapping[str, tuple[float, float]]) -> int:
    """Floats run to 1, or as far as the integers did that they were made of."""
    peak = max((high for _, high in spans.values()), default=0)
    bits = next((n for n in (1, *_SENSOR_BITS) if peak <= (2**n - 1) * (1 + _OVERSHOOT)), 16)
    white = 2**bits - 1
    for name, (low, high) in spans.items():
        # Standardised values and measurements have no white.
        fits = low / white >= -_OVERSHOOT and high / white <= 1 + _OVERSHOOT
        if not fits or (high == peak and bits > 1 and peak < white / 16):
            raise DataError(
                f"{name} has float pixels from {low:g} to {high:g}, so it is unclear which value "
                "is white: scale the images to 0..1 or 0..255, or give arrays"
            )
    return bits


def decode_image(file: File, channels: int, bits: Bits) -> Image.Image:
    """Return the image upright, with eight bits a channel."""
    with _opened(file) as stored:
        upright = _flatten(ImageOps.exif_transpose(stored), bits)
        return upright.convert("L" if channels == 1 else "RGB")


@contextmanager
def _opened(file: File) -> Iterator[ImageFile.ImageFile]:
    head = sniff.read_head(file.path, file.name, DataError)
    try:
        # `Image.open` would refuse a large photo before it could be asked for a smaller one.
        is_photo = head.startswith(b"\xff\xd8\xff")
        opener = (
            JpegImagePlugin.JpegImageFile if is_photo else partial(Image.open, formats=_FORMATS)
        )
        with opener(file.path) as image:
            if is_photo and MOST_PIXELS < image.width * image.height <= _MOST_PHOTO_PIXELS:
                image.draft(None, (image.width // _PHOTO_SCALE, image.height // _PHOTO_SCALE))
                image.info[_SHRUNK] = True
            check_pixels(image.width * image.height, file.name)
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


def check_pixels(count: int, name: str) -> None:
    if count > MOST_PIXELS:
        raise LimitError(f"{name} has {count:,} pixels, over {MOST_PIXELS:,}: shrink it")


def _flatten(image: Image.Image, bits: Bits) -> Image.Image:
    """Eight bits a channel, and white where the image is transparent."""
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
        upper = np.asarray(image).clip(0, 65535) >> (bits.integers - 8)
        return Image.fromarray(upper.astype(np.uint8))
    if image.mode == "F":
        scaled = np.asarray(image) * (255 / (2**bits.floats - 1))
        return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
