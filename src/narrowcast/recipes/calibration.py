"""Write and read calibration statistics. They are one file, so that they can be cached."""

import functools
import json
import threading
import weakref
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from narrowcast.graph.weights import Array
from narrowcast.recipes.maths.inputs import Feedback, InputStats
from narrowcast.recipes.maths.ranges import Distribution

_INDEX = "index.json"
_TRIANGULAR = "transfer"
"""This array is most of the file, so its zeros are left out."""


class CalibrationWriter:
    def __init__(self, path: Path) -> None:
        self._zip, self._lock = zipfile.ZipFile(path, "w"), threading.Lock()
        self._inputs: list[str] = []
        weakref.finalize(self, _abandon, self._zip)

    def add_input(self, key: str, stats: InputStats, feedback: Feedback | None) -> None:
        with self._lock:
            records: list[InputStats | Feedback] = (
                [stats] if feedback is None else [stats, feedback]
            )
            for record in records:
                for field in fields(record):
                    array = getattr(record, field.name)
                    if field.name == _TRIANGULAR:
                        self._add(f"{len(self._inputs)}/shape", np.array(array.shape))
                        array = array[_triangle(array.shape)]
                    self._add(f"{len(self._inputs)}/{field.name}", array)
            self._inputs.append(key)

    def finish(self, distributions: Mapping[str, Distribution]) -> None:
        self._add("counts", np.array([observed.counts for observed in distributions.values()]))
        self._add(
            "bounds",
            np.array([(observed.low, observed.high) for observed in distributions.values()]),
        )
        self._zip.writestr(
            _INDEX, json.dumps({"inputs": self._inputs, "distributions": list(distributions)})
        )
        self._zip.close()

    def _add(self, name: str, array: Array) -> None:
        with self._zip.open(name, "w", force_zip64=True) as file:
            np.lib.format.write_array(file, array, allow_pickle=False)


def _triangle(shape: Sequence[int]) -> Array:
    _, channels, width = shape
    return np.broadcast_to(np.arange(width) <= np.arange(channels)[:, None] % width, shape)


def _abandon(archive: zipfile.ZipFile) -> None:
    """Close an unfinished file, which on a full disk would print a traceback as it is collected."""
    with suppress(OSError):
        archive.close()


class Calibration:
    """Read statistics from a file, if there is one. Large covariances are read only when used."""

    def __init__(self, path: Path | None = None, key: str | None = "") -> None:
        """`key` identifies the statistics in cache keys, or is None if they cannot recur."""
        self.key = key
        self._zip = None if path is None else zipfile.ZipFile(path)
        self._inputs: dict[str, int] = {}
        self.distributions: dict[str, Distribution] = {}
        self.input_stats = functools.cache(self._input_stats)
        if self._zip is not None:
            index = json.loads(self._zip.read(_INDEX))
            self._inputs = {key: number for number, key in enumerate(index["inputs"])}
            found = zip(
                index["distributions"], self._read("bounds"), self._read("counts"), strict=True
            )
            self.distributions = {
                n: Distribution(float(b[0]), float(b[1]), counts) for n, b, counts in found
            }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._zip is not None:
            self._zip.close()

    def misses(self, key: str) -> bool:
        """Return whether other products' inputs were observed, but no row of this one."""
        return bool(self._inputs) and key not in self._inputs

    def feedback(self, key: str) -> Feedback | None:
        if (arrays := self._record(key, Feedback)) is None:
            return None
        transfer = np.zeros(self._read(f"{self._inputs[key]}/shape"), np.float16)
        transfer[_triangle(transfer.shape)] = arrays[_TRIANGULAR]
        return Feedback(**arrays | {_TRIANGULAR: transfer})

    def _input_stats(self, key: str) -> InputStats | None:
        arrays = self._record(key, InputStats)
        return None if arrays is None else InputStats(**arrays)

    def _record(self, key: str, kind: Any) -> dict[str, Array] | None:
        try:
            return {f.name: self._read(f"{self._inputs[key]}/{f.name}") for f in fields(kind)}
        except KeyError:
            return None

    def _read(self, name: str) -> Array:
        assert self._zip is not None
        with self._zip.open(name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
