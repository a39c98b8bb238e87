"""Lay out calibration statistics as arrays, in a file for each input, and read them back."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.graph.weights import Array
from narrowcast.recipes.maths.inputs import Feedback, InputStats
from narrowcast.recipes.maths.ranges import Distribution


def input_arrays(stats: InputStats, feedback: Feedback | None) -> dict[str, Array]:
    if feedback is None:
        return vars(stats)
    # This array is most of the file, so its zeros are left out.
    transfer = feedback.transfer[_triangle(shape := feedback.transfer.shape)]
    return vars(stats) | vars(feedback) | {"transfer": transfer, "shape": np.array(shape)}


def range_arrays(distributions: Mapping[str, Distribution]) -> dict[str, Array]:
    return {
        "names": np.array(list(distributions), str),
        "bounds": np.array([(observed.low, observed.high) for observed in distributions.values()]),
        "counts": np.array([observed.counts for observed in distributions.values()]),
    }


class Calibration:
    """Read the statistics that there are. Large covariances are read only when used."""

    def __init__(
        self, inputs: Mapping[str, Path] = {}, ranges: Path | None = None, key: str | None = ""
    ) -> None:
        """`key` identifies the statistics in cache keys, or is None if they cannot recur."""
        self.key, self._inputs = key, inputs
        self.distributions = {} if ranges is None else _distributions(ranges)
        self.input_stats = functools.cache(self._input_stats)

    def misses(self, key: str) -> bool:
        """Return whether other products' inputs were observed, but no row of this one."""
        return not self.input_stats(key) and any(map(self.input_stats, self._inputs))

    def feedback(self, key: str) -> Feedback | None:
        if (arrays := self._read(key, Feedback, "shape")) is None:
            return None
        transfer = np.zeros(arrays.pop("shape"), np.float16)
        transfer[_triangle(transfer.shape)] = arrays["transfer"]
        return Feedback(**arrays | {"transfer": transfer})

    def _input_stats(self, key: str) -> InputStats | None:
        arrays = self._read(key, InputStats)
        return None if arrays is None else InputStats(**arrays)

    def _read(self, key: str, kind: Any, *further: str) -> dict[str, Array] | None:
        if key not in self._inputs:
            return None
        names = [*(field.name for field in fields(kind)), *further]
        with np.load(self._inputs[key]) as arrays:
            return {name: arrays[name] for name in names} if names[0] in arrays else None


def _distributions(path: Path) -> dict[str, Distribution]:
    with np.load(path) as arrays:
        found = zip(
            arrays["names"].tolist(), arrays["bounds"].tolist(), arrays["counts"], strict=True
        )
    return {name: Distribution(low, high, counts) for name, (low, high), counts in found}


def _triangle(shape: Sequence[int]) -> Array:
    _, channels, width = shape
    return np.broadcast_to(np.arange(width) <= np.arange(channels)[:, None] % width, shape)
