"""Keeps what libraries print off standard output, which belongs to the result."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

_STDOUT, _STDERR = 1, 2
_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_ONE_THREAD = threading.RLock()
"""Two threads that swapped the descriptor at once would leave it swapped."""


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Divert what Python and native code print, for the whole process."""
    with _diverted(_STDERR), redirect_stdout(sys.stderr):
        yield


@contextmanager
def stdout_silenced() -> Iterator[None]:
    """Drop what Python and native code print, for the whole process."""
    with (
        Path(os.devnull).open("w") as nowhere,
        _diverted(nowhere.fileno()),
        redirect_stdout(nowhere),
    ):
        yield


@contextmanager
def _diverted(descriptor: int) -> Iterator[None]:
    if sys.__stdout__ is None or sys.__stderr__ is None:  # the descriptors may be other files
        yield
        return
    with _ONE_THREAD:
        _C_LIBRARY.fflush(None)
        saved = os.dup(_STDOUT)
        os.dup2(descriptor, _STDOUT)
        try:
            yield
        finally:
            _C_LIBRARY.fflush(None)  # C holds text back when it writes to a pipe
            os.dup2(saved, _STDOUT)
            os.close(saved)
