"""A folder of its own for each running process, which its successor inherits and cleans."""

import itertools
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout


@dataclass(frozen=True)
class Slot:
    token: str
    """Unique among running processes, and the same again after a restart."""
    scratch: Path


@contextmanager
def occupy_slot(home: Path, role: str) -> Iterator[Slot]:
    """Take the first free slot of `role`. The lock dies with the process, even on `kill -9`."""
    for number in itertools.count():
        folder = home / "run" / f"{role}-{number}"
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock", blocking=False)
        with suppress(Timeout):
            lock.acquire()
            break
    scratch = folder / "scratch"
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        yield Slot(_read_token(folder / "token"), scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def _read_token(path: Path) -> str:
    if not path.exists() or not path.stat().st_size:
        path.write_text(secrets.token_hex(8))
    return path.read_text()
