"""Keep each measurement as it ends, for later jobs and for this one if it is killed."""

import hashlib
import json
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.measure.cache import Cache

Task = tuple[Any, ...]
"""A task is a named tuple that, with the store's scope, holds all that a result depends on."""
_FORMAT = 8
"""Raise this version when a measurement's meaning changes, so that older entries are ignored."""
_SAVE_SECONDS = 1.0
"""Results that follow each other faster than this are saved together."""


def cache_key(kind: str, *facts: object) -> str:
    text = json.dumps([_FORMAT, *facts], sort_keys=True, default=str)
    return f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:40]}"


class Journals:
    """Keep results in the cache as JSON files (journals), each shared by thousands of tasks."""

    def __init__(self, cache: Cache, folder: Path) -> None:
        self.cache, self.folder = cache, folder
        self.reused = False
        self._contents: dict[str, dict[str, Any]] = {}
        self._unsaved: set[str] = set()
        self._saved_at, self._lock = 0.0, threading.RLock()

    def read(self, journal: str) -> dict[str, Any]:
        with self._lock:
            if journal not in self._contents:
                self._contents[journal] = {}
                # A damaged journal is as good as none: its tasks are measured again.
                with tempfile.TemporaryDirectory(dir=self.folder) as scratch, suppress(ValueError):
                    if self.cache.fetch(journal, path := Path(scratch, journal)):
                        self._contents[journal] = json.loads(path.read_text())
            return self._contents[journal]

    def write(self, journal: str, key: str, value: object) -> None:
        with self._lock:
            self.read(journal)[key] = value
            self._unsaved.add(journal)
            if time.monotonic() - self._saved_at > _SAVE_SECONDS:
                self.save()

    def save(self) -> None:
        with self._lock, tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            while self._unsaved:
                path = Path(scratch, self._unsaved.pop())
                path.write_text(json.dumps(self._contents[path.name]))
                self.cache.store(path.name, path)
            self._saved_at = time.monotonic()


@dataclass(frozen=True)
class Store:
    journals: Journals
    scope: str | None = ""
    """This digest covers what all tasks here depend on. With None, nothing is cached."""
    machine: str = ""
    """This names the hardware, on which times and a quantized model's results depend."""

    @property
    def anywhere(self) -> "Store":
        """Return the store for what fp32 computes, which holds on every machine."""
        return replace(self, machine="")

    @property
    def uncached(self) -> "Store":
        return replace(self, scope=None)

    def within(self, *facts: object) -> "Store":
        """Return a store for tasks that also depend on these facts."""
        return (
            self if self.scope is None else replace(self, scope=cache_key("", self.scope, *facts))
        )

    def key(self, task: Task) -> str:
        return cache_key(type(task).__name__, self.scope, self.machine, task)

    def __contains__(self, task: Task) -> bool:
        return self.scope is not None and self.key(task) in self.journals.read(self._journal(task))

    def result(self, task: Task, measure: Callable[[], object]) -> Any:
        """Return the task's result in JSON types, measuring it only if it is not cached."""
        journal, key = self._journal(task), self.key(task)
        if task in self:
            self.journals.reused = True
            return self.journals.read(journal)[key]
        text = json.dumps(measure(), default=lambda array: array.tolist())
        result = json.loads(text)
        # A failure, whether raised or infinite, may be the machine's, and is never kept.
        if self.scope is not None and "Infinity" not in text:
            self.journals.write(journal, key, result)
        return result

    def find_arrays(self, task: Task) -> Path | None:
        """Return the `.npz` file of a task whose result is too large for a journal, if cached."""
        path = self.journals.folder / self.key(task)
        is_fetched = self.scope is not None and self.journals.cache.fetch(path.name, path)
        if not is_fetched or not zipfile.is_zipfile(path):
            return None
        self.journals.reused = True
        return path

    def keep_arrays(self, task: Task, arrays: Mapping[str, Any]) -> Path:
        path = self.journals.folder / self.key(task)
        path.unlink(missing_ok=True)  # it may share its bytes with an entry of the cache
        with path.open("wb") as file:
            np.savez(file, **arrays)
        if self.scope is not None:
            self.journals.cache.store(path.name, path)
        return path

    def _journal(self, task: Task) -> str:
        return cache_key(f"{type(task).__name__}s", self.scope, self.machine)
