"""Errors of predicted numbers."""

import numpy as np

from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.metrics.base import Array, Metric, Pair, ratio_of_sums


class MeanError(Metric):
    """The mean absolute error for power 1, and the root of the mean squared error for power 2."""

    higher_is_better = False
    has_unit = True

    def __init__(self, name: str, *, power: int, labelled: bool = True) -> None:
        self.name, self._power, self.needs_labels = name, power, labelled
        self.always_absolute = not labelled
        # Noise adds to an error that is already there in proportion to its variance.
        self.drift_power = 1.0 if labelled else 0.5

    def against_fp32(self) -> Metric:
        return MeanError(self.name, power=self._power, labelled=False)

    def terms(self, pair: Pair) -> Array:
        values, truth, counted = read_numbers(pair, labelled=self.needs_labels)
        errors = np.where(counted, np.abs(values - truth), 0) ** self._power
        return np.stack([errors.sum(1), counted.sum(1)], axis=1)

    def score(self, terms: Array) -> float:
        return float(ratio_of_sums(terms, empty=0.0) ** (1 / self._power))

    def drift(self, pair: Pair) -> Array:
        return mean_squared_change(pair)


def mean_squared_change(pair: Pair) -> Array:
    """In the output's own unit, which unlike its size does not depend on the batch."""
    return pair.moments()[1] / max(pair.fp32[0].size, 1)


def read_numbers(pair: Pair, *, labelled: bool) -> tuple[Array, Array, Array]:
    """The candidate's values, the true ones, and which count; each [samples, values]."""
    values, truth = pair.flat()
    counted = np.broadcast_to(True if pair.valid is None else pair.valid, pair.fp32.shape)
    counted = counted.reshape(values.shape)
    if not labelled:
        return values, truth, counted
    labels = pair.batch.labels
    if labels is None or labels.dtype.kind not in "biuf":
        raise DataError('this metric needs labels that are numbers: add a "label" to every sample')
    if labels.size != values.size:
        raise DataError(
            f"the output is {shape_text(pair.as_run(pair.fp32).shape)} but its labels are "
            f"{shape_text(labels.shape)}: give a label for each value, or slice the output"
        )
    truth = labels.reshape(values.shape).astype(np.float64)
    return values, truth, counted & np.isfinite(truth)
