"""Whether a search among the samples' embeddings still finds what fp32's finds."""

import math

import numpy as np

from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import TINY, Array, Pair, ratio_of_sums
from narrowcast.metrics.cosine import Cosine

_NEIGHBOURS, _LARGEST_POOL = 10, 2048


class Neighbours(Cosine):
    """Share of each vector's 10 nearest, by cosine, that are also among fp32's 10 nearest."""

    name = "neighbours"
    reads_every_output = False
    spans_buckets = True
    drift_power = 0.5

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        is_vector = output.is_float and len(output.shape or (0, 0)) == 2
        return None if is_vector else "it needs one vector for each sample"

    def terms(self, pair: Pair) -> Array:
        """Both vectors are kept, until `together` has all the samples."""
        width = pair.fp32.shape[-1]
        both = [each.reshape(len(each), -1, width)[:, 0] for each in (pair.tuned, pair.fp32)]
        vectors = np.stack(both, axis=1).astype(np.float32)
        return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(TINY))

    def together(self, terms: Array) -> Array:
        pools = np.array_split(terms, math.ceil(len(terms) / _LARGEST_POOL))
        return np.concatenate(list(map(_kept, pools)))

    def score(self, terms: Array) -> float:
        return ratio_of_sums(terms, empty=1.0)

    def drift(self, pair: Pair) -> Array:
        return 1 - super().terms(pair)[:, 0]


def _kept(pool: Array) -> Array:
    """Return [kept, wanted] for each sample. Among few samples, fewer count as near."""
    count = min(_NEIGHBOURS, math.ceil((len(pool) - 1) / 4))
    nearest = []
    for vectors in (pool[:, 0], pool[:, 1]):
        distances = -(vectors @ vectors.T)
        np.fill_diagonal(distances, np.inf)
        nearest.append(np.argpartition(distances, count)[:, :count])
    kept = (nearest[0][:, :, None] == nearest[1][:, None]).sum((1, 2))
    return np.stack([kept, np.full(len(pool), count)], axis=1).astype(float)
