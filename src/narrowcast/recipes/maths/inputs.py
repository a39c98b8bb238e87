"""Summarise the input rows that a weight matrix is multiplied with.

Arrays have a leading axis of groups, which is longer than 1 for grouped convolutions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from narrowcast.graph.weights import Array

_MASSIVE = 5.0
_MOST_EXAMPLES = 128
_FEWEST_ROWS = 16
MOST_CORRELATED = 2**27
"""A covariance has at most this many entries. Wider inputs are compensated block by block."""
STEP = 64
"""Rounding takes this many channels at a time, and a block is a whole number of such steps."""


@dataclass(frozen=True)
class InputStats:
    mean: Array
    power: Array
    """This is each channel's mean square, with shape [groups, channels]."""
    innovation: Array
    """This is the part of `power` that error compensation cannot cancel on unseen rows."""
    lows: Array
    highs: Array
    """`lows` and `highs` hold each batch's exact range, with shape [batches, channels]."""
    example_rows: Array
    """These are some input rows of the first group, with shape [rows, channels]."""

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(self.highs, -self.lows).max(0))


@dataclass(frozen=True)
class Feedback:
    """Hold the covariance as (I + U) D (I + U)ᵀ, in units of `spread` and sorted by `order`."""

    order: Array
    spread: Array
    transfer: Array
    """This is U transposed: row k says how much error channel k takes over from each earlier
    channel of its block. The shape is [groups, channels, block width]."""
    pivots: Array
    """This is the square root of D."""

    def as_rows(self) -> Array | None:
        """Return rows that have the first group's covariance, unless it is kept in blocks."""
        _, channels, width = self.transfer.shape
        if width < channels:
            return None
        rows = self.transfer[0] * (self.pivots[0, :, None] * np.float32(np.sqrt(channels)))
        return np.asarray((rows * self.spread[0])[:, np.argsort(self.order)], np.float32)

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield each block's positions in `order`, with its square part of `transfer`."""
        _, channels, width = self.transfer.shape
        for start in range(0, channels, width):
            yield (
                np.s_[start : start + width],
                self.transfer[:, start : start + width, : channels - start],
            )


def summarise(rows: Array, lows: Array, highs: Array) -> tuple[InputStats, Feedback | None]:
    """Compute statistics from shuffled [rows, groups, channels]. This changes `rows`."""
    rows *= _row_weights(rows)[:, None, None]
    held = max(min(len(rows) // 8, _MOST_EXAMPLES), 1)
    mean = rows.mean(0)
    power = np.einsum("rgk,rgk->gk", rows, rows) / len(rows)
    innovation, feedback = power, None
    if len(rows) >= _FEWEST_ROWS and np.isfinite(power).all() and power.any():
        # The fewer rows per channel, the less their correlations can be trusted.
        doubt = 0.01 + 0.1 * power.shape[1] / (len(rows) - held)
        damping = doubt * np.maximum(power - mean**2, 0)
        damping += 1e-4 * power + 0.01 * np.median(power[power > 0])
        feedback = factorise(rows[held:], power, damping)
    if feedback is not None:
        unseen = _innovation(rows[:held], feedback)
        # Too few rows give a covariance that does harm on new data.
        if unseen.sum() < np.square(rows[:held]).mean(0).sum():
            innovation = unseen
        else:
            feedback = None
    example_rows = rows[:_MOST_EXAMPLES, 0].copy()
    return InputStats(mean, power, innovation, lows, highs, example_rows), feedback


def _row_weights(rows: Array) -> Array:
    """Return weights that scale down a transformer's few huge rows, which tolerate huge errors."""
    norms = np.sqrt(np.einsum("rgk,rgk->r", rows, rows))
    limit = _MASSIVE * np.median(norms[norms > 0]) if norms.any() else 1.0
    return np.asarray(limit / np.maximum(norms, limit), np.float32)


def factorise(rows: Array, power: Array, damping: Array) -> Feedback | None:
    count, channels = len(rows), power.shape[1]
    order = np.argsort(-power.sum(0), kind="stable")
    spread = np.sqrt(power + damping)[:, order]
    blocks = math.ceil(power.size * channels / MOST_CORRELATED)
    width = min(math.ceil(channels / blocks / STEP) * STEP, channels)
    transfers = np.zeros((len(power), channels, width), np.float16)
    feedback = Feedback(order, spread, transfers, np.zeros_like(spread))
    for block, transfer in feedback.blocks():
        # Cholesky's method conditions on earlier channels, and rounding needs the later ones.
        backwards, scale = order[block][::-1], spread[:, block][:, ::-1]
        scaled = np.take(rows, backwards, axis=2).transpose(1, 0, 2)
        scaled /= scale[:, None] * np.float32(np.sqrt(count))
        for group, sample in enumerate(scaled):
            covariance = sample.T @ sample
            covariance.flat[:: len(backwards) + 1] += damping[group, backwards] / scale[group] ** 2
            try:
                lower = linalg.cholesky(
                    covariance.T, lower=True, overwrite_a=True, check_finite=False
                )
            except linalg.LinAlgError:
                return None
            feedback.pivots[group, block] = lower.diagonal()[::-1]
            lower /= lower.diagonal().copy()
            transfer[group] = lower.T[::-1, ::-1]
    return feedback


def _innovation(rows: Array, feedback: Feedback) -> Array:
    result = np.empty(feedback.spread.shape, np.float32)
    for block, transfers in feedback.blocks():
        channels = feedback.order[block]
        for group, spread in enumerate(feedback.spread[:, block]):
            scaled, upper = rows[:, group, channels] / spread, transfers[group].astype(np.float32).T
            residuals = linalg.solve_triangular(
                upper, scaled.T, unit_diagonal=True, check_finite=False
            )
            result[group, channels] = np.square(residuals).mean(1) * spread**2
    return result
