"""Decides from the options and the model's input how each image is sized and scaled."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.images.settings import ImageSettings
from narrowcast.data.images.sizing import Size, Sizing
from narrowcast.data.settings import PREPROCESSOR
from narrowcast.data.summary import Guess
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted, shape_text
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.spec.preprocessing import Preprocessing

PIXEL_MASK = "pixel_mask"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class ImagePlan:
    input: ValueInfo
    mask: ValueInfo | None
    channels: int
    channels_last: bool
    size: Size | None
    """Before any padding. None where each image keeps its own proportions."""
    options: Preprocessing
    sizing: Sizing
    notes: list[str]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.input.is_float else np.uint8)

    def shape(self, size: Size) -> tuple[int, ...]:
        size = self.sizing.padded(size)
        return (*size, self.channels) if self.channels_last else (self.channels, *size)

    def pixel_mask(self, size: Size) -> NDArray[np.bool_]:
        """Return where the image is not padding, at the size that the mask's input declares."""
        declared = ((self.mask and self.mask.shape) or [None] * 3)[-2:]
        rows, columns = (
            np.linspace(0, padded, dim if isinstance(dim, int) else padded, endpoint=False) < side
            for dim, padded, side in zip(declared, self.sizing.padded(size), size, strict=True)
        )
        return np.outer(rows, columns)

    def tensor(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """From [height, width, channels] bytes to one sample of the input."""
        options = self.options
        pixels = pixels[..., ::-1] if options.bgr else pixels
        if not self.channels_last:
            pixels = np.moveaxis(pixels, -1, 0)
        values = pixels.astype(self.dtype, order="C")
        if self.input.is_float:
            by_channel = (-1,) if self.channels_last else (-1, 1, 1)
            values *= np.float32(options.scale or 1 / 255)
            values -= np.array(options.mean or 0, np.float32).reshape(by_channel)
            values /= np.array(options.std or 1, np.float32).reshape(by_channel)
        return self.sizing.pad(values, self.channels_last)


def plan_images(member: MemberInfo, given: Preprocessing, settings: ImageSettings) -> ImagePlan:
    """The given options win over the settings."""
    value, mask = _image_input(member)
    dims = (value.shape or [None] * 3)[-3:]
    channels_last = dims[0] not in (1, 3) and dims[2] in (1, 3)
    channels, sides = (dims[2], dims[:2]) if channels_last else (dims[0], dims[1:])
    if isinstance(channels, int) and channels not in (1, 3):
        raise DataError(
            f'input "{value.name}" is {shape_text(value.shape)}, with neither 1 nor 3 channels, '
            "so image files cannot feed it: give arrays instead"
        )
    channels = channels if isinstance(channels, int) else 3
    options = given.over(settings.options)
    sizing, unfollowed = settings.sizing, settings.unfollowed
    if given.resize is not None or given.letterbox:
        sizing = Sizing()
    elif _fed_size(options, sizing) is None and any(isinstance(side, int) for side in sides):
        sizing, unfollowed = Sizing(), (*sizing.settings, *unfollowed)  # the input's size decides
    size = _final_size(value, sides, options, sizing)
    is_guess = value.is_float and (options.scale, options.mean, options.std) == (None, None, None)
    if is_guess and _is_for_imagenet(member) and channels == 3 and not channels_last:
        options = options.model_copy(update=_IMAGENET)
    geometry = _geometry_text(options, size if options.crop or sizing == Sizing() else None)
    notes = [f"Images are {geometry}{sizing.text()}, and {_colours(value, options, channels)}."]
    if is_guess:
        remedy = f"give {PREPROCESSOR}, or --scale, --mean and --std"
        notes.append(Guess(f"The pixels' scaling is only a guess: {remedy}."))
    if unfollowed:
        found = f"Of {PREPROCESSOR}, {quoted(unfollowed)} may change the pixels in ways that"
        remedy = "if so, give the arrays that the processor makes instead"
        notes.append(Guess(f"{found} are not followed: {remedy}."))
    return ImagePlan(value, mask, channels, channels_last, size, options, sizing, notes)


def _as_size(sides: int | Size) -> Size:
    return (sides, sides) if isinstance(sides, int) else sides


def _image_input(member: MemberInfo) -> tuple[ValueInfo, ValueInfo | None]:
    mask = next((value for value in member.inputs if value.name == PIXEL_MASK), None)
    inputs = [value for value in member.inputs if not value.optional and value is not mask]
    if len(inputs) != 1:
        raise DataError(
            f"image files feed one input but the model takes {quoted(v.name for v in inputs)}: "
            "give arrays for all of them instead"
        )
    value = inputs[0]
    is_numeric = value.is_float or value.dtype in ("uint8", "int32", "int64")
    if value.kind != "tensor" or not is_numeric or len(value.shape or [0] * 4) not in (3, 4):
        raise DataError(
            f'the data is images but input "{value.name}" is {value.dtype} '
            f"{shape_text(value.shape)}: check that the data belongs to this model"
        )
    return value, mask


def _asked_size(options: Preprocessing, sizing: Sizing) -> Size | None:
    """Return the size before padding, if it is the same for every image."""
    if options.crop is not None:
        return _as_size(options.crop)
    only_shorter_side = isinstance(options.resize, int) and not options.letterbox
    if options.resize is None or only_shorter_side or sizing.keeps_ratio:
        return None
    return sizing.rounded(_as_size(options.resize))


def _fed_size(options: Preprocessing, sizing: Sizing) -> Size | None:
    if (size := _asked_size(options, sizing)) is not None:
        return sizing.padded(size)
    return None if isinstance(sizing.pad_size, int) else sizing.pad_size


def _final_size(
    value: ValueInfo, sides: list[int | str | None], options: Preprocessing, sizing: Sizing
) -> Size | None:
    size, fed = _asked_size(options, sizing), _fed_size(options, sizing)
    height, width = sides
    if fed is None and isinstance(height, int) and isinstance(width, int):
        fed = size = height, width
    if fed is None and (options.letterbox or isinstance(height, int) or isinstance(width, int)):
        raise DataError(
            f'input "{value.name}" is {shape_text(value.shape)}, which leaves the images\' size '
            "open: give it with --resize HEIGHTxWIDTH"
        )
    if fed and any(isinstance(d, int) and d != n for d, n in zip(sides, fed, strict=True)):
        raise DataError(
            f'input "{value.name}" wants {shape_text(value.shape)} but the preprocessing makes '
            f"images of {fed[0]}x{fed[1]}: correct --resize or --crop"
        )
    return size


def _is_for_imagenet(member: MemberInfo) -> bool:
    return (member.outputs[0].shape or [None])[-1] == _IMAGENET_CLASSES


def _colours(value: ValueInfo, options: Preprocessing, channels: int) -> str:
    if not value.is_float:
        return f"stay 0..255, since the input is {value.dtype}"
    for name, numbers in (("mean", options.mean), ("std", options.std)):
        if len(numbers or ()) not in (0, 1, channels):
            raise DataError(
                f'{name} has {len(numbers or ())} values but input "{value.name}" has {channels} '
                "channels: give one value, or one for each"
            )
    if options.scale is None and max(options.mean or (0,)) > 1:
        raise DataError(
            f"the mean {list(options.mean or ())} is for pixels of 0..255, but they are scaled to "
            "0..1 first: add --scale 1, or divide the mean and std by 255"
        )
    text = f"scaled to 0..{255 * (options.scale or 1 / 255):.4g}"
    if options.mean or options.std:
        mean, std = (
            ",".join(f"{n:g}" for n in each) for each in (options.mean or [0], options.std or [1])
        )
        text += f" with mean {mean} and std {std}"
    return text


def _geometry_text(options: Preprocessing, size: Size | None) -> str:
    final = "" if size is None else f"{size[0]}x{size[1]}"
    if options.letterbox:
        return f"fitted into {final}"
    if options.resize is None:
        if options.crop is None and size is not None:
            return f"resized to cover {final} and cropped to it"
        return f"cropped to {final}" if size else "kept at their own size"
    resized = f"resized to a shorter side of {options.resize}"
    if not isinstance(options.resize, int):
        resized = "resized to {}x{}".format(*options.resize)
    return resized if size in (None, options.resize) else f"{resized}, cropped to {final}"
