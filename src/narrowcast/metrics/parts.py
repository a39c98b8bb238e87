"""Find the parts of an output whose variation is too small for a metric of the whole to see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.errors.wording import MOST_LISTED
from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.classes import SQUASHING_OPS, are_probabilities

_HIDDEN = 2.0
"""A part is hidden if the whole output is this many times as large as the part's variation."""
_GAP, _SPAN = 10.0, 30.0
"""Channels are on different scales across such a gap, or where they spread over such a span."""
_JOINED_GAP = 3.0
"""A smaller gap is enough in an output that a Concat joined."""
_NOISE = 1e-4
"""A part that varies by less than this share of its size is a constant, rounded in fp32."""
_LEAST_SHARE, _FEW_CHANNELS = 0.1, 32
"""Scattered channels below this share of many are outliers or dead, and no part of their own."""
_FEWEST_ROWS = 8
"""A mean is taken over at least this many values."""
_LONGEST_STEP = 16


@dataclass(frozen=True, eq=False)
class Part:
    """A part is some or all channels of an output, without their offset.

    Axes count from the last, so that they fit a pair of any number of samples.
    """

    offset: Array
    """This is fp32's mean over the samples, with the whole output's channels."""
    axis: int = -1
    channels: tuple[int, ...] | None = None
    level_axis: int | None = None
    """Each sample has a level of its own, which is its mean along this axis."""

    def of(self, pair: Pair) -> Pair | None:
        """Return the part of a pair, or None if that has other channels than were surveyed."""
        shape = pair.fp32.shape[-self.offset.ndim :]
        if len(shape) != self.offset.ndim or any(
            own not in (1, size) for own, size in zip(self.offset.shape, shape, strict=True)
        ):
            return None
        valid = np.broadcast_to(True if pair.valid is None else pair.valid, pair.fp32.shape)
        tuned, fp32 = ((each - self.offset) * valid for each in (pair.tuned, pair.fp32))
        if (axis := self.level_axis) is not None:
            level = fp32.sum(axis, keepdims=True) / valid.sum(axis, keepdims=True).clip(min=1)
            tuned, fp32 = ((each - level) * valid for each in (tuned, fp32))
        if self.channels is not None:
            tuned, fp32, valid = (a.take(self.channels, self.axis) for a in (tuned, fp32, valid))
        return replace(pair, tuned=tuned, fp32=fp32, valid=valid)

    def name(self, output: str) -> str:
        """Name the part, with slices in NumPy's notation."""
        if self.channels is None:
            return f"{output} (variation)"
        left, width, slices = set(self.channels), self.offset.shape[self.axis], []
        for first in (channel for channel in self.channels if channel in left):
            run = max((_run(first, step, left) for step in range(1, _LONGEST_STEP + 1)), key=len)
            left -= set(run)
            stop = "" if run.stop >= width else run[-1] + 1
            slices.append(f"{first or ''}:{stop}{f':{run.step}' * (run.step > 1)}")
        listed = " ".join(slices[:MOST_LISTED]) + " and more" * (len(slices) > MOST_LISTED)
        return f"{output}[..., {listed}{', :' * (-1 - self.axis)}] (variation)"


def find_hidden_parts(
    pairs: Sequence[Pair], free: set[str], *, sees_offsets: bool, has_levels: bool
) -> Iterator[Part]:
    """Look through fp32's pairs of one output. `free` holds the inputs' symbolic sizes.

    A metric `sees_offsets` if they do not hide errors from it. With `has_levels`, a sample's own
    mean counts as an offset too.
    """
    if (stacked := _stack(pairs, free)) is None:
        return
    rows, layout = stacked
    variation = rows - (offset := _mean(rows, 0))
    whole = _size(variation if sees_offsets else rows)
    for axis, channels in _split(variation, layout, pairs[0]):
        own_rows, own = (_take(each, layout, axis, channels) for each in (rows, variation))
        part, size = Part(offset.reshape(layout), axis, channels), _size(own)
        for level_axis in range(1 - len(layout), 0) if has_levels else ():
            levelled = replace(part, level_axis=level_axis)
            is_long = all(pair.fp32.shape[level_axis] >= _FEWEST_ROWS for pair in pairs)
            is_cut = channels is not None and level_axis == axis
            if is_long and not is_cut and _HIDDEN * (less := _size_in(pairs, levelled)) <= size:
                part, size = levelled, less
        if _NOISE * _size(own_rows) < size <= whole / _HIDDEN:
            yield part


def split_channels(pairs: Sequence[Pair], free: set[str], axis: int, first: int) -> Iterator[Part]:
    """Yield the channels from `first` on, in a part for each scale."""
    if (stacked := _stack(pairs, free)) is None or stacked[1][axis] == 1:
        return
    rows, layout = stacked
    scales = _scales(rows - (offset := _mean(rows, 0)), layout, axis)
    scales[:first] = 0
    for level in _levels(scales, _GAP, is_bounded=False):
        yield Part(offset.reshape(layout), axis, tuple(sorted(level.tolist())))


def _stack(pairs: Sequence[Pair], free: set[str]) -> tuple[Array, tuple[int, ...]] | None:
    """Return fp32's values as [rows, channels], with NaN for padding, and the channels' layout.

    The layout has the output's rank, with 1 on each axis whose length may vary.
    """
    arrays = [
        pair.as_run(pair.fp32 if pair.valid is None else np.where(pair.valid, pair.fp32, np.nan))
        for pair in pairs
    ]
    if len({array.ndim for array in arrays}) > 1:
        return None
    arrays, declared = [np.atleast_1d(array) for array in arrays], pairs[0].declared
    dims: list[int | str | None] = [None] * arrays[0].ndim
    if declared is not None and len(declared.shape or ()) == len(dims):
        dims = list(declared.shape or ())
        dims.insert(0, dims.pop(declared.batch_axis))
    is_batched = not isinstance(dims[0], int) or any(len(pair.fp32) > 1 for pair in pairs)
    lengths = [{array.shape[axis] for array in arrays} for axis in range(len(dims))]
    fixed = [
        a for a in range(is_batched, len(dims)) if len(lengths[a]) == 1 and dims[a] not in free
    ]
    while True:
        layout = tuple(arrays[0].shape[a] if a in fixed else 1 for a in range(len(dims)))
        last, width = range(-len(fixed), 0), int(np.prod(layout))
        rows = np.concatenate([np.moveaxis(a, fixed, last).reshape(-1, width) for a in arrays])
        if len(rows) >= _FEWEST_ROWS or not fixed:
            return (rows.astype(np.float64), layout) if len(rows) >= _FEWEST_ROWS else None
        fixed.remove(max(fixed, key=layout.__getitem__))  # few samples, so its places pool


def _split(
    variation: Array, layout: tuple[int, ...], example: Pair
) -> Sequence[tuple[int, tuple[int, ...] | None]]:
    """Return the channels of each scale along the axis that has the most, or else the whole."""
    producer, values = example.declared and example.declared.producer, example.fp32
    # Rare classes have small probabilities, and that is as it should be.
    if producer in SQUASHING_OPS or are_probabilities(values.reshape(1, -1, values.shape[-1])):
        return [(-1, None)]
    found: list[tuple[int, tuple[int, ...] | None]] = [(-1, None)]
    for axis in (axis for axis in range(-1, -1 - len(layout), -1) if layout[axis] > 1):
        bounded = np.moveaxis((values >= 0) & (values <= 1), axis, 0)
        is_bounded = bounded.reshape(layout[axis], -1).all(1).mean() > 0.5
        gap = _JOINED_GAP if producer == "Concat" else _GAP
        levels = _levels(_scales(variation, layout, axis), gap, is_bounded=is_bounded)
        parts = [
            (axis, tuple(sorted(level.tolist())))
            for level in levels
            if producer == "Concat" or _stands_alone(level, layout[axis])
        ]
        if len(levels) > 1 and parts and (found[0][1] is None or len(parts) > len(found)):
            found = [*parts]
    return found


def _stands_alone(level: Array, width: int) -> bool:
    is_run = len(level) > 1 and np.ptp(level) == len(level) - 1
    return bool(width <= _FEW_CHANNELS or is_run or len(level) >= _LEAST_SHARE * width)


def _levels(scales: Array, gap: float, *, is_bounded: bool) -> list[Array]:
    """Group the channels that vary by their scales. Scores between 0 and 1 may spread widely."""
    order = np.argsort(-scales)[: np.count_nonzero(scales)]
    levels = np.split(order, np.flatnonzero(scales[order[:-1]] >= gap * scales[order[1:]]) + 1)
    found = []
    for level in filter(len, levels):
        low, high = np.quantile(scales[level], [_LEAST_SHARE, 1 - _LEAST_SHARE])
        if is_bounded or high < _SPAN * low:
            found.append(level)
            continue
        steps = np.log(high / scales[level].clip(low, high)) // np.log(_GAP)
        found += [level[steps == step] for step in np.unique(steps)]
    return found


def _scales(variation: Array, layout: tuple[int, ...], axis: int) -> Array:
    """Return the root mean square of each channel along one axis."""
    by_channel = np.moveaxis(variation.reshape(-1, *layout), axis, 0).reshape(layout[axis], -1)
    return np.sqrt(_mean(np.square(by_channel), 1))


def _take(
    rows: Array, layout: tuple[int, ...], axis: int, channels: tuple[int, ...] | None
) -> Array:
    return rows if channels is None else rows.reshape(-1, *layout).take(channels, axis)


def _mean(values: Array, axis: int | None) -> Array:
    known = ~np.isnan(values)
    return np.asarray(values.sum(axis, where=known) / np.maximum(known.sum(axis), 1))


def _size(values: Array) -> float:
    return float(np.sqrt(_mean(np.square(values), None)))


def _size_in(pairs: Sequence[Pair], part: Part) -> float:
    own = filter(None, map(part.of, pairs))
    return _size(np.concatenate([pair.fp32[pair.valid] for pair in own]))


def _run(first: int, step: int, channels: set[int]) -> range:
    stop = first
    while stop in channels:
        stop += step
    return range(first, stop, step)
