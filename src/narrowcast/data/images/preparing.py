"""Turns decoded images into a model's input, by the options or by the model's own processor."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from narrowcast.data.images.decode import check_pixels
from narrowcast.data.images.plan import ImagePlan, Size
from narrowcast.data.images.processor import (
    AS_SIZED,
    UNSCALED,
    ImageProcessor,
    as_settings,
    shorter_side,
)
from narrowcast.data.settings import PREPROCESSOR
from narrowcast.data.summary import Guess

_LETTERBOX_GREY = 114
_UNEVEN_SIZES = (48, 64), (64, 48)


class Preparer:
    def __init__(self, plan: ImagePlan) -> None:
        self._plan, self._processor, self.notes = plan, None, list[str]()
        if not plan.settings:
            return
        self._processor = processor = self._load()
        if not processor.is_known:
            found = f'The settings name no known processor ("{processor.name}")'
            self.notes.append(Guess(f"{found}: give the arrays that they stand for."))
        if plan.is_sized_by_options or not any(isinstance(side, int) for side in plan.sides):
            return
        blanks = (np.zeros((*size, plan.channels), np.uint8) for size in _UNEVEN_SIZES)
        if len({self._process(blank, "an image")[0].shape for blank in blanks}) > 1:
            self._size_for_the_input()

    def prepare(self, image: Image.Image, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return what to keep of an image for `tensor`, and where that is not padding."""
        plan = self._plan
        if plan.is_sized_by_options:
            image = _sized(image, plan, name)
        pixels = np.asarray(image).reshape(image.height, image.width, plan.channels)
        pixels = pixels[..., ::-1] if plan.options.bgr else pixels
        if self._processor is None:
            values, real = np.moveaxis(pixels, -1, 0), np.ones(pixels.shape[:2], bool)
        else:
            values, real = self._process(pixels, name)
        plan.checked(values.shape[-2:])
        values = np.moveaxis(values, -3, -1) if plan.channels_last else values
        return values, _as_declared(real, plan)

    def tensor(self, kept: NDArray[Any]) -> NDArray[Any]:
        """Without a processor, images are kept as bytes and scaled here."""
        plan, values = self._plan, kept.astype(self._plan.dtype, order="C")
        if self._processor is None and plan.input.is_float:
            by_channel = (-1,) if plan.channels_last else (-1, 1, 1)
            values *= np.float32(plan.options.scale or 1 / 255)
            values -= np.array(plan.options.mean or 0, np.float32).reshape(by_channel)
            values /= np.array(plan.options.std or 1, np.float32).reshape(by_channel)
        return values

    def _load(self) -> ImageProcessor:
        plan = self._plan
        settings = {**plan.settings, **as_settings(plan.options, plan.settings)}
        settings |= AS_SIZED if plan.is_sized_by_options else {}
        settings |= {} if plan.input.is_float else UNSCALED
        return ImageProcessor(settings | {"do_convert_rgb": False})

    def _process(self, pixels: NDArray[Any], name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        assert self._processor is not None
        check_pixels(int(self._processor.most_pixels(*pixels.shape[:2])), f"{name}, once resized,")
        return self._processor(pixels)

    def _size_for_the_input(self) -> None:
        """The processor keeps each image's shape, which an input of a fixed size cannot take."""
        plan, size = self._plan, self._plan.size
        assert size is not None
        side = shorter_side(plan.settings)
        geometry = {"resize": max(side or 0, *size), "crop": size}
        self._plan = replace(plan, options=plan.options.model_copy(update=geometry))
        self._processor = self._load()
        found = (
            f"The input's size overrides the rule of {PREPROCESSOR}, and images are cropped to it"
        )
        if side is None and "size" in plan.settings:
            self.notes.append(Guess(f"{found}: give --resize."))


def _sized(image: Image.Image, plan: ImagePlan, name: str) -> Image.Image:
    height, width = _resized((image.height, image.width), plan)
    check_pixels(height * width, f"{name}, once resized,")
    method = Image.Resampling[(plan.options.interpolation or "bilinear").upper()]
    image = image.resize((width, height), method)
    if (size := plan.size) is None or size == (height, width):
        return image
    check_pixels(size[0] * size[1], f"{name}, once padded,")
    fill = (_LETTERBOX_GREY if plan.options.letterbox else 0,) * plan.channels
    canvas = Image.new(image.mode, size[::-1], fill)
    canvas.paste(image, (-((width - canvas.width) // 2), -((height - canvas.height) // 2)))
    return canvas


def _resized(own: Size, plan: ImagePlan) -> Size:
    options, size = plan.options, plan.size
    if size is not None and (options.letterbox or (options.resize, options.crop) == (None, None)):
        ratios = [final / side for final, side in zip(size, own, strict=True)]
        return _scaled(own, min(ratios) if options.letterbox else max(ratios))
    if options.resize is not None and not isinstance(options.resize, int):
        return options.resize
    # Rounding down, in whole numbers, is what torchvision and Transformers do.
    wanted, side = options.resize or min(own), min(own)
    if options.max_side is not None and max(own) * wanted > options.max_side * side:
        return _scaled(own, options.max_side / max(own))
    return max(own[0] * wanted // side, 1), max(own[1] * wanted // side, 1)


def _scaled(size: Size, ratio: float) -> Size:
    return max(round(size[0] * ratio), 1), max(round(size[1] * ratio), 1)


def _as_declared(real: NDArray[Any], plan: ImagePlan) -> NDArray[Any]:
    """Return the mask at the size that its input declares, or an empty one without that input."""
    if plan.mask is None:
        return real[:0]
    for axis, dim in enumerate((plan.mask.shape or [None] * 3)[-2:]):
        if isinstance(dim, int):
            real = real.take(np.arange(dim) * real.shape[axis] // dim, axis)
    return real
