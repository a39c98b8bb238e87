"""Keeps decoded samples on disk, so that each is decoded once and none stays in memory."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


class ArrayFile:
    """Arrays of any shapes and types, end to end in one file. Safe to read from many threads."""

    def __init__(self, arrays: Iterable[NDArray[Any]], path: Path) -> None:
        self._path = path
        self._places: list[tuple[int, tuple[int, ...], np.dtype[Any]]] = []
        with path.open("wb") as file:
            for array in arrays:
                self._places.append((file.tell(), array.shape, array.dtype))
                file.write(array.tobytes())

    def __len__(self) -> int:
        return len(self._places)

    def shape(self, index: int) -> tuple[int, ...]:
        return self._places[index][1]

    def __getitem__(self, index: int) -> NDArray[Any]:
        offset, shape, dtype = self._places[index]
        return np.fromfile(self._path, dtype, math.prod(shape), offset=offset).reshape(shape)
