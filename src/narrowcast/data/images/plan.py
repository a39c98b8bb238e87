"""Decides from the options and the model's input how each image is sized and scaled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast.data.settings import PREPROCESSOR
from narrowcast.data.summary import Guess
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted, shape_text
from narrowcast.graph.signature import Dim, MemberInfo, ValueInfo
from narrowcast.spec.preprocessing import Preprocessing

Size = tuple[int, int]
"""Height and width."""
PIXEL_MASK = "pixel_mask"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class ImagePlan:
    input: ValueInfo
    mask: ValueInfo | None
    channels: int
    channels_last: bool
    sides: list[Dim]
    """The input declares this height and width."""
    options: Preprocessing
    settings: Mapping[str, Any]
    """With these, a processor of Transformers does what the options do not say."""
    notes: list[str]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.input.is_float else np.uint8)

    @property
    def is_sized_by_options(self) -> bool:
        return not self.settings or self.options.resize is not None or bool(self.options.letterbox)

    @property
    def size(self) -> Size | None:
        """Return the size that the options give every image, or None if each keeps its shape."""
        options, (height, width) = self.options, self.sides
        size = options.crop or (options.resize if options.letterbox else None)
        size = (size, size) if isinstance(size, int) else size
        size = size or (None if isinstance(options.resize, int) else options.resize)
        if size is None and isinstance(height, int) and isinstance(width, int):
            size = height, width
        if size is None and (options.letterbox or any(isinstance(n, int) for n in self.sides)):
            raise DataError(
                f'input "{self.input.name}" is {shape_text(self.input.shape)}, which leaves the '
                "images' size open: give it with --resize HEIGHTxWIDTH"
            )
        return size and self.checked(size)

    def checked(self, size: Size) -> Size:
        if any(isinstance(d, int) and d != n for d, n in zip(self.sides, size, strict=True)):
            raise DataError(
                f'input "{self.input.name}" wants {shape_text(self.input.shape)} but the '
                f"preprocessing makes images of {size[0]}x{size[1]}: correct --resize or --crop"
            )
        return size


def plan_images(
    member: MemberInfo, options: Preprocessing, settings: Mapping[str, Any]
) -> ImagePlan:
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
    is_unsaid = (options.scale, options.mean, options.std) == (None, None, None)
    is_guess = value.is_float and is_unsaid and not settings
    if is_guess and _is_for_imagenet(member) and channels == 3 and not channels_last:
        options = options.model_copy(update=_IMAGENET)
    plan = ImagePlan(value, mask, channels, channels_last, sides, options, settings, [])
    geometry = "sized by the processor"
    if plan.is_sized_by_options:
        geometry = _geometry_text(options, plan.size)
    colours = _colours(value, options, channels)
    if settings and value.is_float:
        colours = "scaled by the processor" + " and the options" * (not is_unsaid)
    plan.notes.append(f"Images are {geometry}, and {colours}.")
    if is_guess:
        remedy = f"give {PREPROCESSOR}, or --scale, --mean and --std"
        plan.notes.append(Guess(f"The pixels' scaling is only a guess: {remedy}."))
    return plan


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
