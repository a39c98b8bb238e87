"""Keep a provider that compiles graphs from building more engines than it must.

An engine takes a range of shapes, and each shape outside it costs another build. The reference runs
every batch before a candidate does, so the shapes that it was fed give the range.
"""

import hashlib
import math
import re
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from narrowcast.data.batch import Feed
from narrowcast.targets.base import ShapeProfile, ShapeRange

Shapes = tuple[tuple[int, ...], ...]
_DRAFT_PREFIX = re.compile(r"^.*\.onnx:", re.IGNORECASE)
"""In the drafts of a set of models, an input's name starts with its graph's."""
_KEPT_ENGINES = 8
"""Each engine holds a copy of the weights, and a search leaves most of its models behind."""


class SeenShapes:
    """These are the shapes that one graph has been fed, in the order of its inputs' own names."""

    def __init__(self) -> None:
        self._counts: Counter[Shapes] = Counter()
        self._extremes: dict[tuple[int, int, int], tuple[int, list[np.ndarray]]] = {}
        self._typical: Shapes | None = None

    def add(self, arrays: list[np.ndarray]) -> None:
        self._counts[tuple(array.shape for array in arrays)] += 1
        for at, array in enumerate(arrays):
            for axis, size in enumerate(array.shape):
                for sign in (-1, 1):
                    known = self._extremes.get((at, axis, sign))
                    if known is None or sign * size > sign * known[0]:
                        self._extremes[at, axis, sign], self._typical = (size, arrays), None

    def ranges(self) -> list[ShapeRange]:
        """Return each input's range. It changes only when it grows, so that engines stay valid."""
        if self._typical is None:
            by_size = sorted(self._counts.elements(), key=lambda each: sum(map(math.prod, each)))
            self._typical = by_size[len(by_size) // 2]

        def bound(at: int, rank: int, sign: int) -> tuple[int, ...]:
            return tuple(self._extremes[at, axis, sign][0] for axis in range(rank))

        return [
            ShapeRange(bound(at, len(shape), -1), shape, bound(at, len(shape), 1))
            for at, shape in enumerate(self._typical)
        ]

    def extremes(self) -> list[list[np.ndarray]]:
        """Return a few feeds that together reach both ends of every axis."""
        return list({id(arrays): arrays for _, arrays in self._extremes.values()}.values())


class Engines:
    """This holds what all sessions of a job share: the shapes seen, and the provider's caches."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="narrowcast-engines-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._graphs: dict[object, SeenShapes] = {}
        self._recent: list[Path] = []
        self._lock = threading.Lock()

    def observe(self, feed: Feed) -> None:
        with self._lock:
            self._seen(feed).add([feed[name] for name in _tensor_names(feed)])

    def profile(self, feed: Feed, inputs: Collection[str]) -> ShapeProfile:
        """Return the ranges of these inputs, over all that the feed's graph has been fed."""
        with self._lock:
            ranges = zip(_tensor_names(feed), self._seen(feed).ranges(), strict=True)
        return {name: each for name, each in ranges if name in inputs}

    def extremes(self, feed: Feed) -> list[Feed]:
        names = _tensor_names(feed)
        with self._lock:
            found = self._seen(feed).extremes()
        return [{**feed, **dict(zip(names, arrays, strict=True))} for arrays in found]

    def folder_for(self, model: Path) -> Path:
        """Return a folder for this very file's engine, and drop the one that was used longest ago.

        The provider tells models apart by their names alone, so in a shared folder it would run
        one candidate's engine for another whose weights or scales differ.
        """
        stat = model.stat()
        facts = model.absolute(), stat.st_mtime_ns, stat.st_size
        folder = self.folder / hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        with self._lock:
            folder.mkdir(exist_ok=True)
            self._recent = [*(each for each in self._recent if each != folder), folder]
            if len(self._recent) > _KEPT_ENGINES:
                shutil.rmtree(self._recent.pop(0))
        return folder

    def _seen(self, feed: Feed) -> SeenShapes:
        """A graph is known by its inputs, which all versions of it share."""
        key = tuple((_own_name(name), feed[name].ndim) for name in _tensor_names(feed))
        return self._graphs.setdefault(key, SeenShapes())


def covers(profile: ShapeProfile, feed: Feed) -> bool:
    return all(
        least <= size <= most
        for name, each in profile.items()
        for least, size, most in zip(each.least, feed[name].shape, each.most, strict=True)
    )


def _own_name(name: str) -> str:
    return _DRAFT_PREFIX.sub("", name)


def _tensor_names(feed: Feed) -> list[str]:
    return sorted((name for name in feed if isinstance(feed[name], np.ndarray)), key=_own_name)
