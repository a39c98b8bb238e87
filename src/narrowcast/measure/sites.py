"""Define the disturbances that probes add to a tensor."""

import math
from dataclasses import dataclass

import numpy as np

from narrowcast.graph.weights import Array, read_in_parts
from narrowcast.recipes.maths.ranges import Levels
from narrowcast.recipes.ops import Op, Product

_MOST_NOISE_VALUES = 2**18
"""Drawing noise for a large tensor would cost more than the run, so rows of it are repeated."""
_FEWEST_NOISE_ROWS = 16


@dataclass(frozen=True)
class NoiseSite:
    """Noise on an op's result gives its gain: the drift per unit of `Recipe.local_error`."""

    tensor: str
    op: Op
    size: float
    """This is the noise's squared norm per row, set to match the op's own rounding error."""

    def disturbance(self, shape: Array, rng: np.random.Generator) -> Array:
        product = self.op.product
        axis = 1 if product is not None and product.window is not None else len(shape) - 1
        others = np.delete(shape, axis)
        width, rows = int(shape[axis]), int(others.prod())
        distinct = min(rows, max(_MOST_NOISE_VALUES // max(width, 1), _FEWEST_NOISE_ROWS))
        noise = rng.standard_normal((distinct, width), np.float32)
        if product is not None:
            noise = _like_rounding(noise, product, rng)
        energy = float(np.square(noise, dtype=np.float64).sum()) / max(distinct, 1)
        noise *= math.sqrt(self.size / energy) if energy else 0
        if distinct < rows:
            noise = noise[rng.integers(distinct, size=rows)]
            noise *= rng.choice(np.array([-1, 1], np.float32), (rows, 1))
        return np.ascontiguousarray(np.moveaxis(noise.reshape(*others, width), -1, axis))


@dataclass(frozen=True)
class RoundingSite:
    """Rounding a tensor to its calibrated 8-bit levels measures the drift that this causes."""

    tensor: str
    levels: Levels
    size: float = 1.0

    def disturbance(self, values: Array, rng: np.random.Generator) -> Array:
        return np.asarray(self.levels.round(values) - values)


Site = NoiseSite | RoundingSite


def _like_rounding(noise: Array, product: Product, rng: np.random.Generator) -> Array:
    """Scale noise by each output's weights, and add noise that passes through a plain product."""
    weight, is_plain = product.weight, product.window is None
    inputs = rng.standard_normal((len(noise), weight.shape[1] * is_plain), np.float32)
    energy, passed = np.zeros(noise.shape[1], np.float32), np.zeros_like(noise)
    for rows, part in read_in_parts(weight.tensor):
        by_output = np.moveaxis(part, weight.output_axis, 0).reshape(
            part.shape[weight.output_axis], -1
        )
        outputs, read = (slice(None), rows) if weight.output_axis else (rows, slice(None))
        energy[outputs] += np.einsum("nk,nk->n", by_output, by_output)
        if is_plain:
            passed[:, outputs] += inputs[:, read] @ by_output.T
    return np.asarray(noise * np.sqrt(energy) + passed)
