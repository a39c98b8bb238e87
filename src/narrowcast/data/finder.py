"""Finds the file that a table's cell names."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from narrowcast.data.files import File


class Finder:
    """Looks a file up by any ending of its path that is its alone, with or without its suffix."""

    def __init__(self, files: Sequence[File]) -> None:
        names = [set(_spellings(file.name)) for file in files]
        uses = Counter(name for each in names for name in each)
        self._indexes = {n: at for at, each in enumerate(names) for n in each if uses[n] == 1}

    def find(self, cell: str) -> int | None:
        return next((self._indexes[n] for n in _endings(cell) if n in self._indexes), None)


def plain_path(path: str) -> str:
    """The path, without what differs between file systems."""
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/")


def _spellings(name: str) -> Iterator[str]:
    yield from _endings(name)
    yield from _endings(name.removesuffix(PurePosixPath(name).suffix))


def _endings(path: str) -> Iterator[str]:
    """The longest first."""
    parts = plain_path(path).split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))
