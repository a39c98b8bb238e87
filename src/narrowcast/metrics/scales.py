"""Finds the parts of an output that are too small for a metric of the whole to see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.classes import are_probabilities

SCALE_GAP = 30.0
"""At this ratio a tolerance of 0.02 lets the small values be more than half wrong."""
_LEAST_SHARE = 0.1
"""Scattered channels below this share of an axis are outliers or dead, and no part of their own."""
_LONGEST_STEP = 16
_FEWEST_VALUES = 4
"""A channel's scale is judged from at least this many."""


@dataclass(frozen=True)
class SmallPart:
    """These channels along one axis share a scale that lies far below that of others."""

    shape: tuple[int, ...]
    axis: int
    channels: tuple[int, ...]
    ratio: float

    def slices(self) -> list[str]:
        """Return slices in NumPy's notation that together select the channels."""
        is_last = self.axis == len(self.shape) - 1 > 0
        prefix, left, slices = "..., " if is_last else ":, " * self.axis, set(self.channels), []
        width = self.shape[self.axis]
        for first in (channel for channel in self.channels if channel in left):
            run = max((_run(first, step, left) for step in range(1, _LONGEST_STEP + 1)), key=len)
            left -= set(run)
            stop = "" if run.stop >= width else run[-1] + 1
            slices.append(f"[{prefix}{first or ''}:{stop}{f':{run.step}' * (run.step > 1)}]")
        return slices


def find_small_parts(pairs: Sequence[Pair]) -> Iterator[SmallPart]:
    """Look along each axis of one output, whose pairs come from several batches."""
    declared = pairs[0].declared
    arrays = [pair.as_run(pair.fp32) for pair in pairs]
    if len({array.ndim for array in arrays}) > 1 or not arrays[0].ndim:
        return
    # Rare classes have small probabilities, and that is as it should be.
    if all(are_probabilities(array.reshape(1, -1, array.shape[-1])) for array in arrays):
        return
    # With several samples in a batch, axis 0 runs over them.
    first = int(any(len(pair.batch.samples) > 1 for pair in pairs))
    axes = list(range(arrays[0].ndim))  # as the model orders them
    if declared is not None and len(declared.shape or ()) == len(axes):
        axes.insert(declared.batch_axis, axes.pop(0))
    shape = tuple(arrays[0].shape[axis] for axis in axes)
    is_joined = declared is not None and declared.producer == "Concat"
    for axis in range(first, len(axes)):
        if (scales := _scales(arrays, axis)) is not None:
            for channels, ratio in _lower_levels(scales, is_joined=is_joined):
                yield SmallPart(shape, axes.index(axis), channels, ratio)


def _scales(arrays: Sequence[Array], axis: int) -> Array | None:
    """Return each channel's root mean square, if the axis has one length and enough values."""
    if len({array.shape[axis] for array in arrays}) > 1:
        return None
    rows = [np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]) for array in arrays]
    if (count := sum(map(len, rows))) < _FEWEST_VALUES:
        return None
    return np.asarray(np.sqrt(sum(np.square(r, dtype=np.float64).sum(0) for r in rows) / count))


def _lower_levels(scales: Array, *, is_joined: bool) -> Iterator[tuple[tuple[int, ...], float]]:
    """Cut the channels at each wide gap in their scales, and yield all levels but the largest."""
    order = np.argsort(-scales)[: np.count_nonzero(scales)]
    gaps = np.flatnonzero(scales[order[:-1]] >= SCALE_GAP * scales[order[1:]]) + 1

    def is_part(level: Array) -> bool:
        is_run = len(level) > 1 and np.ptp(level) == len(level) - 1
        return is_joined or is_run or len(level) >= _LEAST_SHARE * len(order)

    for larger, level in pairwise(filter(is_part, np.split(order, gaps))):
        yield tuple(sorted(level.tolist())), float(scales[larger].min() / scales[level].max())


def _run(first: int, step: int, channels: set[int]) -> range:
    stop = first
    while stop in channels:
        stop += step
    return range(first, stop, step)
