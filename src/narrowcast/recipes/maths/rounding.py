"""Round a weight matrix [groups, inputs, outputs] to integers with symmetric scales.

With statistics, each input's rounding error is passed on to the inputs that follow it. This is
GPTQ (Frantar et al., 2022) in the LDLQ form of Chee et al. (2023), widest channels first.
"""

from dataclasses import dataclass

import numpy as np

from narrowcast.graph.weights import Array
from narrowcast.recipes.maths.inputs import STEP, Feedback, InputStats

_COLUMNS = 4096
_SAMPLED_COLUMNS, _EXTREME_COLUMNS = 48, 8
_CONCENTRATION = 0.75
_SHRINKS, _SHRINK_AT_4_BITS = 5, 0.05
"""A coarse grid tries this many scales, each smaller by this share. Finer grids shrink less."""
_SMALLEST_SCALE = 1e-20
_HALF = np.finfo(np.float16)


@dataclass(frozen=True)
class Grid:
    low: int
    high: int
    block: int | None = None
    """This many inputs share a scale. With None, all inputs of an output share one."""

    @classmethod
    def of(cls, bits: int, block: int | None = None) -> "Grid":
        return cls(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, block)

    def blocks(self, inputs: int) -> int:
        return -(-inputs // (self.block or inputs))


@dataclass(frozen=True)
class Rounded:
    """Hold a quantized matrix, such that matrix · factor ≈ integers · scales."""

    integers: Array
    scales: Array
    """The scales have shape [groups, blocks, outputs]."""
    shift: Array
    """This bias correction, [groups, outputs], is what rounding takes from the mean output."""


def blank(shape: tuple[int, int, int], grid: Grid, *, wide: bool = False) -> Rounded:
    """Return placeholder arrays of the right shapes, for a model that is only timed."""
    groups, inputs, outputs = shape
    scales = np.ones((groups, grid.blocks(inputs), outputs), np.float32)
    integers = np.zeros(shape, np.int16 if wide else np.int8)
    return Rounded(integers, scales, np.zeros((groups, outputs), np.float32))


def round_matrix(
    matrix: Array,
    grid: Grid,
    *,
    factor: Array | None = None,
    stats: InputStats | None = None,
    feedback: Feedback | None = None,
    least_scale: Array | None = None,
    copies: Array | None = None,
) -> Rounded:
    """Quantize a matrix to `grid`. Inputs whose `factor` is 0 get zeros and add no shift.

    An input with several `copies` has that many times the grid's range, to be shared among them.
    """
    groups, inputs, outputs = matrix.shape
    result = blank((groups, inputs, outputs), grid, wide=copies is not None)
    reach = np.ones((inputs, 1), np.float32) if copies is None else copies[:, None]
    limits = grid.low * reach.astype(np.float32), grid.high * reach.astype(np.float32)
    factor = np.ones(inputs, np.float32) if factor is None else factor.astype(np.float32)
    inverse = np.divide(1, factor, out=np.zeros_like(factor), where=factor != 0)
    transfer = None if feedback is None else feedback.transfer.astype(np.float32)
    power = np.ones((groups, inputs), np.float32) if stats is None else stats.innovation
    block_of = np.arange(inputs) // (grid.block or inputs)
    for start in range(0, outputs, _COLUMNS):
        columns = np.s_[..., start : start + _COLUMNS]
        scaled = np.multiply(matrix[columns], factor[:, None], order="C")
        spread = scaled if copies is None else scaled / reach.astype(np.float32)
        scales = _scales(spread, grid, power * inverse**2)
        if least_scale is not None:
            scales = np.maximum(scales, least_scale[columns][:, None])
        steps = scales if grid.block is None else scales[:, block_of]
        scaled /= steps
        if feedback is None or transfer is None:
            integers = np.clip(np.rint(scaled), *limits)
        else:
            integers = _compensate(scaled, steps * inverse[:, None], limits, feedback, transfer)
        result.integers[columns], result.scales[columns] = integers, scales
        if stats is not None:
            scaled -= integers
            scaled *= steps
            result.shift[columns] = ((stats.mean * inverse)[:, None] @ scaled)[:, 0]
    return result


def sample_columns(matrix: Array, peaks: Array | None) -> Array:
    """Return a few columns, scaled so that their sums of squares estimate the whole matrix's.

    The outputs that lean most on the inputs with the highest `peaks` are always among them.
    """
    outputs = matrix.shape[2]
    if outputs <= _SAMPLED_COLUMNS + 2 * _EXTREME_COLUMNS:
        return np.ascontiguousarray(matrix)
    extreme = np.zeros(0, int)
    if peaks is not None:
        widest = np.argsort(-peaks)[: 2 * _EXTREME_COLUMNS]
        leaning = (np.abs(matrix[0, widest]) * peaks[widest, None]).max(0)
        norms = np.sqrt(np.einsum("kn,kn->n", matrix[0], matrix[0])) + _SMALLEST_SCALE
        extreme = np.unique([np.argsort(-x)[:_EXTREME_COLUMNS] for x in (leaning, leaning / norms)])
    others = np.setdiff1d(np.arange(outputs), extreme)
    even = others[np.linspace(0, len(others) - 1, _SAMPLED_COLUMNS).astype(int)]
    weight = np.float32(np.sqrt(len(others) / len(even)))
    return np.concatenate([matrix[..., even] * weight, matrix[..., extreme]], axis=2)


def expected_error(
    matrix: Array,
    grid: Grid,
    power: Array,
    factor: Array | None = None,
    copies: Array | None = None,
) -> float:
    """Estimate the squared error per output row, for uniform and independent rounding errors.

    An output with far more than its share of the error counts for more. It is one that large
    inputs and large weights drive together, and models give such outputs special roles.
    """
    energies = np.einsum("gkn,gkn->gn", matrix, matrix)
    if factor is not None:
        matrix = matrix * (factor if copies is None else factor / copies)[:, None]
        power = np.divide(power, factor**2, out=np.zeros_like(power), where=factor != 0)
    starts = np.arange(0, matrix.shape[1], grid.block or matrix.shape[1])
    peaks = np.maximum.reduceat(np.abs(matrix), starts, axis=1).astype(np.float64)
    steps = peaks / ((grid.high - grid.low) / 2)
    errors = np.einsum("gbn,gb->gn", steps**2 / 12, np.add.reduceat(power, starts, axis=1))
    if factor is None or not (live := (errors > 0) & (energies > 0)).any():
        return float(errors.sum())
    shares = errors[live] / energies[live]
    return float(errors[live] @ np.maximum(shares / (2 * np.median(shares)), 1) ** _CONCENTRATION)


def _scales(matrix: Array, grid: Grid, power: Array) -> Array:
    """Choose the scales with the least squared error, counting each input by its `power`."""
    if grid.low == -grid.high:
        peaks = np.maximum(matrix.max(1, keepdims=True), -matrix.min(1, keepdims=True))
        return np.asarray(np.maximum(peaks / grid.high, _SMALLEST_SCALE), np.float32)
    groups, inputs, outputs = matrix.shape
    padding = (0, 0), (0, -inputs % (grid.block or inputs))
    blocks = np.pad(matrix, (*padding, (0, 0))).reshape(groups, grid.blocks(inputs), -1, outputs)
    # The grid has one more negative level, so a signed scale gives that to the largest weight.
    highs, lows = blocks.max(2), blocks.min(2)
    widest = np.where(highs > -lows, highs, lows) / grid.low
    if grid.high > 64:
        return _in_half(widest)
    shrinks = 1 - _SHRINK_AT_4_BITS * (-8 / grid.low) ** 0.5 * np.arange(_SHRINKS)
    candidates = [_in_half(widest * np.float32(shrink)) for shrink in shrinks]
    weights = np.pad(power, padding).astype(np.float32).reshape(*blocks.shape[:2], 1, -1)
    errors = np.empty((len(candidates), *widest.shape), np.float32)
    for block in range(blocks.shape[1]):  # a block at a time stays in the processor's cache
        for scales, error in zip(candidates, errors, strict=True):
            levels = blocks[:, block] / scales[:, block, None]
            levels -= np.rint(levels).clip(grid.low, grid.high)
            error[:, block] = (weights[:, block] @ np.square(levels, out=levels))[:, 0]
    return np.asarray(np.choose(np.argmin(errors * np.square(candidates), axis=0), candidates))


def _in_half(scales: Array) -> Array:
    """Round block scales to the fp16 values in which they are stored, avoiding zero."""
    sizes = np.abs(scales).clip(_HALF.smallest_subnormal, _HALF.max).astype(np.float16)
    return np.asarray(np.copysign(sizes.astype(np.float32), scales), np.float32)


def _compensate(
    levels: Array, steps: Array, limits: tuple[Array, Array], feedback: Feedback, transfer: Array
) -> Array:
    """Round `levels`, which are weights in units of `steps`, passing each error onwards."""
    order = feedback.order
    levels = levels[:, order]
    steps = steps[:, order] * feedback.spread[:, :, None]
    per_step = np.divide(1, steps, out=np.zeros_like(steps), where=np.abs(steps) > 1e-30)
    errors = np.empty_like(levels)
    lows, highs = (list(limit[order, 0]) for limit in limits)
    for start in range(0, len(order), STEP):
        stop = min(start + STEP, len(order))
        first = start - start % transfer.shape[2]  # the first channel of this block
        owed = transfer[:, start:stop, : start - first] @ errors[:, first:start]
        for k in range(start, stop):
            wanted = (transfer[:, k : k + 1, start - first : k - first] @ errors[:, start:k])[:, 0]
            wanted += owed[:, k - start]
            wanted *= per_step[:, k]
            level = levels[:, k]
            wanted += level
            np.maximum(np.rint(wanted, out=wanted), lows[k], out=wanted)
            np.minimum(wanted, highs[k], out=wanted)
            level -= wanted
            np.multiply(level, steps[:, k], out=errors[:, k])
            level[...] = wanted
    return levels[:, np.argsort(order)]
