"""Cosine similarity to fp32's output."""

import numpy as np

from narrowcast.metrics.base import Array, Metric, Pair


class Cosine(Metric):
    """Mean over samples of the cosine between the flattened output and fp32's."""

    name = "cosine"
    reads_every_output = True

    def terms(self, pair: Pair) -> Array:
        energy, squared_error, overlap = pair.moments()
        norms = np.sqrt(energy) * np.sqrt(np.maximum(energy + 2 * overlap + squared_error, 0))
        cosines = np.divide(energy + overlap, norms, out=np.zeros_like(norms), where=norms > 0)
        return np.where(squared_error == 0, 1.0, cosines.clip(-1, 1))[:, None]

    def score(self, terms: Array) -> float:
        return float(terms.mean())

    def drift(self, pair: Pair) -> Array:
        return 1 - self.terms(pair)[:, 0]
