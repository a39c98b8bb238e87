"""The error of rounding activations to 8 bits, and the per-channel factor that lessens it.

Dividing a channel by a factor and multiplying its weights by the same moves difficulty from one
side to the other: SmoothQuant (Xiao et al., 2023) and AWQ (Lin et al., 2024). The widest channels
can instead stay in fp32, as in LLM.int8() (Dettmers et al., 2022).
"""

from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.graph.weights import Array
from narrowcast.recipes.maths.inputs import InputStats

OUTLIERS = 16
_STRENGTHS = (0.25, 0.5, 0.75)
_WIDEST_FACTOR = 1e3


def batch_noise(stats: InputStats, factor: Array) -> Array:
    """Per channel, the squared error with one range per batch."""
    inverse = _inverse(factor)
    spans = (stats.highs * inverse).max(1, initial=0) - (stats.lows * inverse).min(1, initial=0)
    return step_noise(stats, np.mean(np.square(spans / 255, dtype=np.float64)) * factor**2)


def row_noise(stats: InputStats, factor: Array, block: int | None = None) -> Array:
    """Per channel, the squared error with a symmetric range per row, or per block of a row."""
    channels = len(factor)
    sizes = np.abs(stats.witnesses) * _inverse(factor)
    peaks = np.maximum.reduceat(sizes, np.arange(0, channels, block or channels), axis=1)
    squared_steps = np.square(peaks / 127, dtype=np.float64).mean(0)
    return step_noise(stats, squared_steps.repeat(block or channels)[:channels] * factor**2)


def step_noise(stats: InputStats, squared_steps: Array | float) -> Array:
    """A channel that is smaller than the step is lost, but no more than that."""
    return np.asarray(np.minimum(squared_steps / 12, stats.power[0]))


def output_error(noise: Array, matrix: Array) -> float:
    return float(noise @ np.square(matrix[0], dtype=np.float64).sum(1))


def choose_factor(
    stats: InputStats,
    matrices: Sequence[Array],
    error: Callable[[Array, Array], float],
    *,
    outliers: bool = False,
) -> Array:
    """The factor with the least `error(matrix, factor)` over all readers of one input.

    With `outliers`, the channels that still set the range get a factor of 0.
    """
    peaks = np.maximum(stats.highs, -stats.lows).max(0)
    relative = [np.abs(m[0]) / np.maximum(np.abs(m[0]).max(0), 1e-30) for m in matrices]
    weights = _around_one(np.concatenate(relative, axis=1).max(1))
    candidates = [np.ones_like(peaks)]
    for size in (peaks, np.sqrt(stats.innovation[0])):
        candidates += [_around_one(size) ** a / weights ** (1 - a) for a in _STRENGTHS]
    if outliers:
        for factor in candidates:
            factor[np.argsort(-peaks / np.sqrt(factor), kind="stable")[:OUTLIERS]] = 0

    def total(factor: Array) -> float:
        return float(sum(np.log(error(matrix, factor) + 1e-300) for matrix in matrices))

    return np.asarray(min(candidates, key=total), np.float32)


def _around_one(sizes: Array) -> Array:
    """A channel that happened to be quiet during calibration must not be amplified much."""
    middle = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.asarray(np.clip(sizes / middle, 0.1, _WIDEST_FACTOR))


def _inverse(factor: Array) -> Array:
    return np.asarray(np.divide(1, factor, out=np.zeros_like(factor), where=factor != 0))
