"""Tells a full disk or a lack of memory from other faults, however a library reports it."""

import errno
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from narrowcast.errors import DeviceError, NarrowcastError, ResourceError

FULL_DISK_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# NumPy and `tempfile` give no such number.
_NO_SPACE = re.compile(r"requested and \d+ written|Not enough free space|No usable temporary dir")
_NO_MEMORY = re.compile(
    r"Cannot allocate memory|can't start new thread|failed to map segment|Arena alloc failed"
)


@contextmanager
def explain_exhaustion() -> Iterator[None]:
    """Raise `ResourceError` for any error that began so, even if it has come to blame a file."""
    unrelated = sys.exception()
    try:
        yield
    except (DeviceError, ResourceError):
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and cause is not unrelated:
            if is_full_disk(cause):
                raise ResourceError(_describe_full_disk(cause), "storage") from error
            if is_out_of_memory(cause):
                raise ResourceError(
                    "the machine ran out of memory: lower the batch size, stop other work, or use "
                    "a larger machine",
                    "memory",
                ) from error
            cause = cause.__context__
        raise


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and (
        error.errno in FULL_DISK_ERRNOS or _NO_SPACE.search(str(error)) is not None
    )


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, NarrowcastError):  # it may quote a user's file
        return False
    return isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)) is not None


def _describe_full_disk(error: BaseException) -> str:
    reason = getattr(error, "strerror", None) or "a write was cut short"
    return (
        f"a disk is full ({reason}): free some space for the result and for the scratch files in "
        f"{tempfile.tempdir or 'the temporary folder'}, or set TMPDIR to a larger disk"
    )
