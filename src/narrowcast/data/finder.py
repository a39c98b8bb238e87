"""Finds the file that a table's cell names."""

import posixpath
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
        self._files, self._exact = files, {file.name: at for at, file in enumerate(files)}
        self._folders = {_plain(file.folders[-1]) for file in files if file.folders}

    def find(self, name: str, where: File) -> int | None:
        """Return the position of the file that `where` means by a name, which is relative to it."""
        path = posixpath.normpath(posixpath.join(*where.folders, name.replace("\\", "/")))
        by_ending = (self._indexes[each] for each in _endings(path) if each in self._indexes)
        if (at := self._exact.get(path, next(by_ending, None))) is None:
            return None
        # Paths go stale when a folder is moved, but `train/1.wav` is never `test/1.wav`.
        meant = _plain(PurePosixPath(path).parent.name)
        is_inside = meant in map(_plain, self._files[at].folders)
        return at if is_inside or meant not in self._folders else None


def _plain(path: str) -> str:
    """The path, without what differs between file systems."""
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/")


def _spellings(name: str) -> Iterator[str]:
    yield from _endings(name)
    yield from _endings(name.removesuffix(PurePosixPath(name).suffix))


def _endings(path: str) -> Iterator[str]:
    """The longest first."""
    parts = _plain(path).split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))
