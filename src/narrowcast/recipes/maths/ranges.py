"""Record a tensor's values in calibration, and choose the fixed range that suits them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from narrowcast.graph.weights import Array

# A bin is a float32's sign, exponent and first mantissa bits, so no range must be known ahead.
_DROPPED_BITS = 19
_BINS = 2 ** (32 - _DROPPED_BITS)
_SAMPLED = 2**15
_PERCENTILES = (99.999, 99.99, 99.9)
_CLIPPING_WEIGHT = 4.0  # clipping is biased, and it hits the values that matter most
_MASKED, _IGNORED = -50, 8
_HEADROOM = 1.25  # the largest value stays on a level, as the 1 of a mask must
FP8_MAX = 448.0


@dataclass(frozen=True)
class Distribution:
    low: float
    high: float
    """`low` and `high` bound the tensor's finite values."""
    counts: Array

    @classmethod
    def range_of(cls, tensor: Array) -> "Distribution":
        """Record only a tensor's range, since half precision needs no histogram."""
        low, high = float(tensor.min(initial=0)), float(tensor.max(initial=0))
        if not np.isfinite([low, high]).all():
            return cls.range_of(tensor[np.isfinite(tensor)])
        return cls(low, high, np.zeros(0, np.int32))

    @classmethod
    def of(cls, tensor: Array, seed: Sequence[int]) -> "Distribution":
        values = tensor.ravel()
        if len(values) > _SAMPLED:
            values = values[np.random.default_rng(seed).integers(len(values), size=_SAMPLED)]
        values = values[np.isfinite(values)]
        counts = np.bincount(values.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        return replace(cls.range_of(tensor), counts=counts.astype(np.int32))

    def __or__(self, other: "Distribution") -> "Distribution":
        counts = self.counts + other.counts
        return Distribution(min(self.low, other.low), max(self.high, other.high), counts)

    def within(self, low: float, high: float) -> "Distribution":
        """Return the distribution of the values once they are clipped."""
        return replace(self, low=max(self.low, low), high=min(self.high, high))

    def without_masks(self) -> "Distribution":
        """Raise the scores that a mask has lowered to just where a softmax still ignores them."""
        values = self.histogram()[0]
        return self.within(values[values > _MASKED].min(initial=0) - _IGNORED, np.inf)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def histogram(self) -> tuple[Array, Array]:
        """Return the non-zero bins' outer edges in rising order, and each bin's share."""
        bins = np.flatnonzero(self.counts).astype(np.uint32)
        bins = bins[bins % (_BINS // 2) != 0]
        edges = (bins << _DROPPED_BITS | (1 << _DROPPED_BITS) - 1).view(np.float32)
        order = np.argsort(edges)
        shares = self.counts[bins[order]] / max(int(self.counts.sum()), 1)
        return edges[order].astype(np.float64).clip(self.low, self.high), shares


@dataclass(frozen=True)
class Levels:
    """These quantization parameters give value ≈ (stored − zero) · scale."""

    scale: float
    zero: int
    dtype: np.dtype

    def round(self, values: Array) -> Array:
        """Round values as QuantizeLinear followed by DequantizeLinear would."""
        steps = self.stored(values).astype(np.float32) - np.float32(self.zero)
        return np.asarray(steps * np.float32(self.scale))

    def stored(self, values: Array) -> Array:
        scaled = values / np.float32(self.scale)
        if self.dtype.kind not in "iu":
            return np.asarray(scaled.clip(-FP8_MAX, FP8_MAX), self.dtype)
        limits = np.iinfo(self.dtype)
        return np.asarray((np.rint(scaled) + self.zero).clip(limits.min, limits.max), self.dtype)


def fp8_levels(observed: Distribution) -> Levels:
    """Choose an fp8 scale with twofold headroom, which costs a float no relative precision."""
    scale = 2 * observed.peak / FP8_MAX or 1.0
    return Levels(scale, 0, np.dtype(ml_dtypes.float8_e4m3fn))


def int8_levels(observed: Distribution, *, symmetric: bool) -> Levels:
    """Choose the int8 range of least error among the full one, shrunken ones and percentiles."""
    values, shares = observed.histogram()
    if not len(values):
        return spanning_levels(observed.low, observed.high, symmetric)
    below, above = np.cumsum(shares), np.cumsum(shares[::-1])
    ranges = [(observed.low * part, observed.high * part) for part in np.geomspace(1, 0.25, 9)]
    for percentile in _PERCENTILES:
        tail = min(1 - percentile / 100, below[-1] / 2)
        low, high = values[np.searchsorted(below, tail)], values[-1 - np.searchsorted(above, tail)]
        ranges.append((min(low, 0), max(high, 0)))

    def error(bounds: tuple[float, float]) -> float:
        levels = spanning_levels(*bounds, symmetric)
        reach = 127 * levels.scale
        excess = values - values.clip(*((-reach, reach) if symmetric else bounds))
        inside = np.minimum(levels.scale**2 / 12, values**2)
        return float(shares @ (inside + _CLIPPING_WEIGHT * excess**2))

    return spanning_levels(*min(ranges, key=error), symmetric)


def int16_levels(observed: Distribution, *, is_clamped: bool) -> Levels:
    """Leave room for values that calibration did not meet, which costs 16 bits next to nothing."""
    room = 1 if is_clamped else _HEADROOM
    return unsigned_levels(room * observed.low, room * observed.high, np.dtype(np.uint16))


def spanning_levels(low: float, high: float, symmetric: bool) -> Levels:
    if symmetric:
        return Levels(max(-low, high, 1e-20) / 127, 0, np.dtype(np.int8))
    return unsigned_levels(low, high, np.dtype(np.uint8))


def unsigned_levels(low: float, high: float, dtype: np.dtype) -> Levels:
    scale = max(high - low, 1e-20) / np.iinfo(dtype).max
    return Levels(scale, round(-low / scale), dtype)
