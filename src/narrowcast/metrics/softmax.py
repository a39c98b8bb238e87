"""Softmax arithmetic on [rows, classes] logits, a cache-sized block at a time."""

from collections.abc import Iterator

import numpy as np

from narrowcast.metrics.base import Array

BLOCK_VALUES = 2**16
_LARGEST_EXPONENT = 60.0
_SMALLEST_EXPONENT = -60.0  # below about -87 float32 goes subnormal, which is many times slower


def cross_entropy(logits: Array, classes: Array) -> Array:
    """Per row, −log softmax(logits)[class]."""
    losses = np.empty(len(logits))
    for rows in _blocks(logits):
        peaks = logits[rows].max(1, keepdims=True)
        chosen = np.take_along_axis(logits[rows], classes[rows, None], 1)
        gaps = peaks.astype(np.float64) - chosen
        losses[rows] = np.log(_weights(logits[rows], peaks).sum(1)) + gaps[:, 0]
    return losses


def divergence(fp32: Array, tuned: Array) -> Array:
    """Per row, KL(softmax(fp32) ‖ softmax(tuned)).

    With p fp32's probabilities and d the logits' error centred under p, this is log E[exp d].
    Unlike a difference of two log-sums, that stays accurate in float32 for tiny errors.
    """
    result = np.empty(len(fp32))
    for rows in _blocks(fp32):
        weights = _weights(fp32[rows], fp32[rows].max(1, keepdims=True))
        totals = weights.sum(1)
        with np.errstate(over="ignore", invalid="ignore"):
            error = tuned[rows] - fp32[rows]
            error -= (np.vecdot(weights, error) / totals)[:, None]
        if not error.max() < _LARGEST_EXPONENT / 2:
            result[rows] = _plain_divergence(fp32[rows], tuned[rows])
            continue
        growth = np.exp(error)
        growth -= 1
        growth -= error  # its mean under p is zero, apart from rounding that this cancels
        result[rows] = np.log1p(np.vecdot(weights, growth).astype(np.float64) / totals)
    return np.asarray(np.maximum(result, 0))


def total_variation(fp32: Array, tuned: Array) -> Array:
    """Per row, the share of the probability that moved to other classes."""
    result = np.empty(len(fp32))
    for rows in _blocks(fp32):
        before, after = (_weights(a[rows], a[rows].max(1, keepdims=True)) for a in (fp32, tuned))
        moved = before / before.sum(1, keepdims=True) - after / after.sum(1, keepdims=True)
        result[rows] = np.abs(moved).sum(1) / 2
    return result


def _plain_divergence(fp32: Array, tuned: Array) -> Array:
    def log_softmax(logits: Array) -> Array:
        shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))

    expected = log_softmax(fp32)
    return np.asarray(np.vecdot(np.exp(expected), expected - log_softmax(tuned)))


def _weights(logits: Array, peaks: Array) -> Array:
    with np.errstate(over="ignore"):
        shifted: Array = logits - peaks
    if shifted.min() < _SMALLEST_EXPONENT:
        np.maximum(shifted, _SMALLEST_EXPONENT, out=shifted)
    return np.asarray(np.exp(shifted, out=shifted))


def _blocks(logits: Array) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // max(logits.shape[1], 1))
    return (slice(start, start + step) for start in range(0, len(logits), step))
