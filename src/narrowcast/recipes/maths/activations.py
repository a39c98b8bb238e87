"""Estimate the error of 8-bit activations, and choose a per-channel factor that lessens it.

Dividing a channel by a factor and multiplying its weights by the same moves difficulty from one
side to the other: SmoothQuant (Xiao et al., 2023) and AWQ (Lin et al., 2024). The widest channels
can instead stay in fp32, as in LLM.int8() (Dettmers et al., 2022), or be fed to the product several
times, as in outlier channel splitting (Zhao et al., 2019).
"""

from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.graph.weights import Array
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.maths.ranges import Levels, spanning_levels

OUTLIERS = 16
SPLIT_CHANNELS = 8
_STRENGTHS = (0.25, 0.5, 0.75)
_WIDEST_FACTOR = 1e3


def fixed_levels(stats: InputStats, factor: Array) -> Levels:
    """Return the levels that span all calibration rows, once those are divided by `factor`."""
    inverse = _inverse(factor)
    low, high = (stats.lows * inverse).min(initial=0), (stats.highs * inverse).max(initial=0)
    return spanning_levels(float(low), float(high), symmetric=False)


def batch_step(stats: InputStats, factor: Array) -> float:
    """Return the mean squared step with one range per batch."""
    inverse = _inverse(factor)
    spans = (stats.highs * inverse).max(1, initial=0) - (stats.lows * inverse).min(1, initial=0)
    return float(np.mean(np.square(spans / 255, dtype=np.float64)))


def row_noise(stats: InputStats, factor: Array, block: int | None = None) -> Array:
    """Return each channel's squared error with a symmetric range per row or per block."""
    channels = len(factor)
    sizes = np.abs(stats.example_rows) * _inverse(factor)
    peaks = np.maximum.reduceat(sizes, np.arange(0, channels, block or channels), axis=1)
    squared_steps = np.square(peaks / 127, dtype=np.float64).mean(0)
    return step_noise(stats, squared_steps.repeat(block or channels)[:channels] * factor**2)


def step_noise(stats: InputStats, squared_steps: Array | float) -> Array:
    """Return each channel's rounding noise, step² / 12, capped at the channel's mean square."""
    return np.asarray(np.minimum(squared_steps / 12, stats.power[0]))


def output_error(noise: Array, matrix: Array) -> float:
    return float(noise @ np.square(matrix[0], dtype=np.float64).sum(1))


def input_error(stats: InputStats, levels: Levels, matrix: Array) -> float:
    """Return a product's squared error per row from rounding and clipping its input."""
    excess = np.maximum(stats.highs - levels.round(stats.highs), 0).max(0) ** 2
    noise = np.square(levels.round(stats.example_rows) - stats.example_rows).mean(0)
    return output_error(noise + excess / len(stats.example_rows), matrix)


def choose_factor(
    stats: InputStats,
    matrices: Sequence[Array],
    error: Callable[[Array, Array], float],
    *,
    outliers: bool = False,
    copies: Array | None = None,
) -> Array:
    """Return the factor with the least `error(matrix, factor)` over all readers of one input.

    With `outliers`, the channels that still set the range get a factor of 0.
    """
    peaks = stats.peaks
    weights = _weight_sizes(matrices) / (1 if copies is None else copies)
    candidates = [np.ones_like(peaks)]
    for size in (peaks, np.sqrt(stats.innovation[0])):
        candidates += [_around_one(size) ** a / weights ** (1 - a) for a in _STRENGTHS]
    if outliers:
        for factor in candidates:
            factor[np.argsort(-peaks / np.sqrt(factor), kind="stable")[:OUTLIERS]] = 0

    def total(factor: Array) -> float:
        return float(sum(np.log(error(matrix, factor) + 1e-300) for matrix in matrices))

    return np.asarray(min(candidates, key=total), np.float32)


def difficulties(stats: InputStats, matrices: Sequence[Array]) -> Array:
    """Return each channel's values times its weights, which no smoothing can lessen."""
    return np.asarray(_around_one(stats.peaks) * _weight_sizes(matrices))


def allot_copies(stats: InputStats, matrices: Sequence[Array], extra: int) -> Array:
    """Share `extra` columns among the channels that are the most difficult.

    They go out in pairs: an odd number of copies can have offsets that are centred on zero.
    """
    difficulty = difficulties(stats, matrices)
    hardest = np.argsort(-difficulty, kind="stable")[:SPLIT_CHANNELS]
    copies = np.ones(len(difficulty), np.float32)
    for _ in range(extra // 2):
        copies[hardest[np.argmax(difficulty[hardest] / copies[hardest])]] += 2
    return copies


def copy_layout(copies: Array) -> tuple[Array, Array]:
    """Return the channel of each extra column, and its offset in quantization steps.

    Rounding n copies at offsets 1/n apart and adding them up rounds to an n-th of a step.
    """
    channels, offsets = [], []
    for channel in np.flatnonzero(copies > 1):
        count = int(copies[channel])
        shifts = [shift for shift in range(-(count // 2), count // 2 + 1) if shift]
        channels += [channel] * len(shifts)
        offsets += [shift / count for shift in shifts]
    return np.array(channels), np.array(offsets, np.float32)


def spread_over_copies(integers: Array, copies: Array) -> Array:
    """Share each channel's integers evenly among its copies, as int8 [inputs + extra, outputs]."""
    own, extra = integers.astype(np.int8), []
    for channel in np.flatnonzero(copies > 1):
        count = int(copies[channel])
        parts = (integers[channel] + np.arange(count)[:, None]) // count
        own[channel] = parts[0]
        extra.append(parts[1:].astype(np.int8))
    return np.concatenate([own, *extra])


def _weight_sizes(matrices: Sequence[Array]) -> Array:
    """Return each channel's largest weight, relative to the other weights of the same output."""
    relative = [np.abs(m[0]) / np.maximum(np.linalg.norm(m[0], axis=0), 1e-30) for m in matrices]
    return _around_one(np.concatenate(relative, axis=1).max(1))


def _around_one(sizes: Array) -> Array:
    """Divide sizes by their median and clip them, so quiet channels are not amplified much."""
    middle = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.asarray(np.clip(sizes / middle, 0.1, _WIDEST_FACTOR))


def _inverse(factor: Array) -> Array:
    return np.asarray(np.divide(1, factor, out=np.zeros_like(factor), where=factor != 0))
