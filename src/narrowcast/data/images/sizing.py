"""The rules for an image's size that a `preprocessor_config.json` has, and the options do not."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
"""Height and width."""
_ROUNDINGS = {"down": np.floor, "nearest": np.rint, "up": np.ceil}


@dataclass(frozen=True)
class Sizing:
    keeps_ratio: Literal["nearest", "within"] | None = None
    """Of the scales that give `resize`'s height or width, the one nearer to 1, or the smaller."""
    multiple: int = 1
    """Each side is resized to a multiple of this."""
    rounding: Literal["down", "nearest", "up"] = "nearest"
    padding: Literal["after", "around", "mirrored"] | None = None
    """Zeros below and to the right, zeros on all sides, or a reflection below and right."""
    pad_size: Size | int = 1
    """The padding reaches this size, or a multiple of this number."""
    settings: tuple[str, ...] = ()
    """These are the names of the settings that the rules come from."""

    def fitted(self, own: Size, wanted: Size) -> tuple[float, float]:
        if self.keeps_ratio is None:
            return wanted
        scales = [final / side for final, side in zip(wanted, own, strict=True)]
        if self.keeps_ratio == "within":
            return int(own[0] * min(scales)), int(own[1] * min(scales))
        scale = min(scales, key=lambda each: abs(1 - each))
        return own[0] * scale, own[1] * scale

    def rounded(self, size: tuple[float, float]) -> Size:
        height, width = map(int, _ROUNDINGS[self.rounding](np.divide(size, self.multiple)))
        return max(height, 1) * self.multiple, max(width, 1) * self.multiple

    def padded(self, size: Size) -> Size:
        if not isinstance(step := self.pad_size, int):
            return step
        # A mirrored side grows even if it is a multiple already, as Swin2SR's does.
        height, width = (math.ceil((n + (self.padding == "mirrored")) / step) for n in size)
        return height * step, width * step

    def pad(self, values: NDArray[Any], channels_last: bool) -> NDArray[Any]:
        if self.padding is None:
            return values
        height, width = values.shape[:2] if channels_last else values.shape[1:]
        lacking = np.subtract(self.padded((height, width)), (height, width))
        before = lacking // 2 * (self.padding == "around")
        widths = [*zip(before, lacking - before, strict=True)]
        widths.insert(2 if channels_last else 0, (0, 0))
        return np.pad(values, widths, "symmetric" if self.padding == "mirrored" else "constant")

    def text(self) -> str:
        """Return the words that follow the plain resizing in a note."""
        parts = [" as nearly as their proportions allow"] if self.keeps_ratio else []
        if self.multiple > 1:
            parts.append(f", in multiples of {self.multiple}")
        if not isinstance(self.pad_size, int):
            parts.append(", padded to {}x{}".format(*self.pad_size))
        elif self.padding:
            parts.append(f", padded to multiples of {self.pad_size}")
        return "".join(parts)
