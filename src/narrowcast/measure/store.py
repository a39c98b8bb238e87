"""Measurements that later jobs can reuse, under keys that name all that they depend on."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from narrowcast.measure.cache import Cache

_FORMAT = 1
"""Raise it when a measurement's meaning changes: older entries are then never asked for."""


def cache_key(kind: str, *facts: object) -> str:
    text = json.dumps([_FORMAT, *facts], sort_keys=True, default=str)
    return f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:40]}"


class Ledger:
    """A JSON object that grows as jobs measure more."""

    def __init__(self, cache: Cache, key: str, folder: Path) -> None:
        self._cache, self._key, self._folder = cache, key, folder
        self.entries: dict[str, Any] = {}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if cache.fetch(key, path := Path(scratch, key)):
                try:
                    self.entries = json.loads(path.read_text())
                except ValueError:  # damaged: measure again
                    self.entries = {}
        self.reused = bool(self.entries)
        self._saved = json.dumps(self.entries)

    def save(self) -> None:
        if (text := json.dumps(self.entries)) != self._saved:
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                (path := Path(scratch, self._key)).write_text(text)
                self._cache.store(self._key, path)
            self._saved = text
