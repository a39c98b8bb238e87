"""Let a job's timeout interrupt the reading and rewriting of a large model."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from narrowcast.errors import ResourceError

LEAST_SECONDS = 30.0
"""Loading always gets this long, so that a short timeout still gives a report on a small model."""
_END: ContextVar[tuple[float, float]] = ContextVar("deadline", default=(math.inf, math.inf))


@contextmanager
def loading_deadline(timeout: float | None) -> Iterator[None]:
    seconds = timeout or math.inf
    token = _END.set((time.monotonic() + max(seconds, LEAST_SECONDS), seconds))
    try:
        yield
    finally:
        _END.reset(token)


def check_deadline() -> None:
    end, timeout = _END.get()
    if time.monotonic() > end:
        raise ResourceError(
            f"the timeout of {timeout:g} s passed while the model was being read and prepared: "
            "raise it",
            "time",
        )
