"""Spread a product's hardest input channels over all the others, by a rotation of low rank.

Rotating both the rows and the weight leaves their product as it is, and evens out both: QuaRot
(Ashkboos et al., 2024). A few Householder reflections, I − V Vᵀ, do so for the channels that need
it, at the cost of two thin products.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg

from narrowcast.graph.weights import Array
from narrowcast.recipes.maths.activations import difficulties
from narrowcast.recipes.maths.inputs import Feedback, InputStats, factorise

ROTATED = 16
_PEAK = 1.5
"""What a channel receives adds about this many times its root mean square to the range."""


@dataclass(frozen=True)
class Rotation:
    hard: Array
    vectors: Array
    """This is V. Each column swaps one hard channel with a pattern of signs over the others."""

    @classmethod
    def of(cls, stats: InputStats, matrices: Sequence[Array]) -> Self:
        hard, others = np.split(
            np.argsort(-difficulties(stats, matrices), kind="stable"), [ROTATED]
        )
        others = np.sort(others[len(others) % ROTATED :])
        signs = np.tile(linalg.hadamard(ROTATED), (len(others) // ROTATED, 1))
        signs = signs * np.random.default_rng(0).choice([-1, 1], (len(others), 1))
        vectors = np.zeros((len(stats.peaks), ROTATED), np.float32)
        vectors[others], vectors[hard, np.arange(ROTATED)] = signs / np.sqrt(len(others)), 1
        return cls(hard, vectors)

    def rows(self, rows: Array, factor: Array) -> Array:
        """Smooth and rotate rows, as the model does."""
        scaled = rows / factor
        return np.asarray(scaled - (scaled @ self.vectors) @ self.vectors.T)

    def weight(self, matrix: Array, factor: Array) -> Array:
        scaled = matrix * factor[:, None]
        scaled -= self.vectors @ (self.vectors.T @ scaled)
        return np.asarray(scaled)

    def stats(self, stats: InputStats, factor: Array) -> InputStats:
        """Estimate the statistics of the rotated rows from those of the given ones."""
        lows, highs = stats.lows / factor, stats.highs / factor
        moved = np.linalg.norm(np.maximum(highs, -lows)[:, self.hard], axis=1, keepdims=True)
        margin = _PEAK * moved / np.sqrt(len(factor))
        lows[:, self.hard] = highs[:, self.hard] = 0
        power, innovation = (
            np.full_like(each, np.mean(each / factor**2))
            for each in (stats.power, stats.innovation)
        )
        bounds = {"lows": lows - margin, "highs": highs + margin}
        mean = self.rows(stats.mean, factor)
        return replace(stats, mean=mean, power=power, innovation=innovation, **bounds)

    def feedback(self, feedback: Feedback | None, factor: Array) -> Feedback | None:
        """Factorise the covariance of the rotated rows, if that of the given ones is whole."""
        if feedback is None or (rows := feedback.as_rows()) is None:
            return None
        rotated = self.rows(rows, factor)
        power = np.square(rotated).mean(0, keepdims=True)
        return factorise(rotated[:, None], power, damping=1e-4 * power)
