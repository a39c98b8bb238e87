"""The worst single value, as `numpy.allclose` judges it."""

import numpy as np

from narrowcast.metrics.base import Array, Metric, Pair


class AllClose(Metric):
    """The least t for which `allclose(y, y₃₂, rtol=t, atol=t)` holds on every sample."""

    name = "allclose"
    higher_is_better = False
    reads_every_output = True
    always_absolute = True
    drift_power = 0.5

    def terms(self, pair: Pair) -> Array:
        return np.asarray(_excess(pair).max(1, keepdims=True, initial=0))

    def score(self, terms: Array) -> float:
        return float(terms.max())

    def drift(self, pair: Pair) -> Array:
        excess = _excess(pair)
        return np.asarray(np.vecdot(excess, excess) / max(excess.shape[1], 1))


def _excess(pair: Pair) -> Array:
    tuned, fp32 = pair.flat()
    return np.asarray(np.abs(tuned - fp32) / (1 + np.abs(fp32)))
