"""Keep statistics and probes between jobs, as files under opaque keys."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Protocol

DEFAULT_CAPACITY = 8 * 2**30
OF_DATA = "holdout"
"""An entry whose key starts so is about the samples alone, and outlives any model."""


class Cache(Protocol):
    """A cache keeps files under short keys that are valid file names. Entries may vanish."""

    def fetch(self, key: str, destination: Path) -> bool:
        """Make the entry appear at `destination`, which the caller will only read."""

    def store(self, key: str, source: Path) -> None:
        """Keep `source`, replacing an earlier entry. The caller will not change the file."""


class NoCache:
    def fetch(self, key: str, destination: Path) -> bool:
        return False

    def store(self, key: str, source: Path) -> None:
        """Keep nothing."""


class FolderCache:
    """Keep entries in a folder, and drop the least recently used beyond `capacity` bytes."""

    def __init__(self, folder: Path, *, capacity: int = DEFAULT_CAPACITY) -> None:
        self._folder, self._capacity = folder, capacity
        folder.mkdir(parents=True, exist_ok=True)

    def fetch(self, key: str, destination: Path) -> bool:
        try:
            os.utime(self._folder / key)
            _link_or_copy(self._folder / key, destination)
        except FileNotFoundError:
            return False
        return True

    def store(self, key: str, source: Path) -> None:
        if source.stat().st_size > self._capacity:
            return
        with tempfile.TemporaryDirectory(dir=self._folder) as staging:
            _link_or_copy(source, Path(staging, key))
            Path(staging, key).replace(self._folder / key)
        self._evict()

    def _evict(self) -> None:
        try:
            entries = [(path.stat(), path) for path in self._folder.iterdir() if path.is_file()]
        except FileNotFoundError:  # another job is evicting
            return
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if total + stat.st_size > self._capacity:
                path.unlink(missing_ok=True)
            else:
                total += stat.st_size


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.unlink(missing_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:  # another file system
        shutil.copyfile(source, destination)
