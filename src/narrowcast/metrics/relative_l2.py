"""Relative distance from fp32's output."""

import math

import numpy as np

from narrowcast.metrics.base import TINY, Array, Metric, Pair


class RelativeL2(Metric):
    """‖y − y₃₂‖ / ‖y₃₂‖ over all samples."""

    name = "relative_l2"
    higher_is_better = False
    reads_every_output = True
    always_absolute = True
    drift_power = 0.5

    def terms(self, pair: Pair) -> Array:
        energy, squared_error, _ = pair.moments()
        return np.stack([squared_error, energy], axis=1)

    def score(self, terms: Array) -> float:
        squared_error, energy = terms.sum(0)
        return math.sqrt(squared_error) / max(math.sqrt(energy), TINY)
