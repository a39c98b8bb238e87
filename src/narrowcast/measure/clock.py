"""Track a job's progress, the time that each stage takes, and its deadline."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from narrowcast.report import Progress, Stage

logger = logging.getLogger("narrowcast")
# Where each stage typically starts, as a share of the whole job.
_STARTS: dict[Stage, float] = {
    "normalise": 0.0,
    "export": 0.01,
    "split": 0.05,
    "observe": 0.06,
    "list": 0.3,
    "price": 0.31,
    "probe": 0.38,
    "solve": 0.55,
    "verify": 0.56,
    "confirm": 0.88,
}
_LONG_SECONDS, _TELLING = 60, 0.03
"""After this long and this share of a job, progress says how long the rest takes at that pace.
Loading and exporting do not count, since their share varies too much."""


class OutOfTimeError(Exception):
    """The job's timeout has passed, so the search must end with what it has."""


class Clock:
    def __init__(self, timeout: float | None, listener: Callable[[Progress], None]) -> None:
        self._started = self._entered = time.monotonic()
        self._timeout, self._listener = timeout or math.inf, listener
        self._stage: Stage = "normalise"
        self._fraction, self._starts, self._end = 0.0, _STARTS, 1.0
        self._seconds: dict[Stage, float] = {}
        self._loaded = 0.0, 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def enter(self, stage: Stage, message: str) -> None:
        self.stage_seconds()
        if self._stage == "split":
            self._loaded = self.elapsed, self._starts.get(stage, 0)
        self._stage = stage
        logger.info("%s: %s", stage, message)
        self.advance(0, message)

    def advance(self, done: float, message: str) -> None:
        """Report progress, where `done` is the finished share of the present stage."""
        start = self._starts[self._stage]
        end = min((later for later in self._starts.values() if later > start), default=self._end)
        self._fraction = max(self._fraction, start + min(done, 1) * (end - start))
        seconds, share = self.elapsed - self._loaded[0], self._fraction - self._loaded[1]
        if self._loaded[0] and seconds > _LONG_SECONDS and share > _TELLING and self._fraction < 1:
            left = seconds * (1 - self._fraction) / share
            message += f", about {math.ceil(left / 60)} min left"
        self._listener(Progress(stage=self._stage, fraction=self._fraction, message=message))

    @contextmanager
    def scheduled(self, starts: Mapping[Stage, float], *, end: float) -> Iterator[None]:
        """Let stages start at other shares of the job, for work that is not a search."""
        self._starts, self._end = dict(starts), end
        try:
            yield
        finally:
            self._starts, self._end = _STARTS, 1.0

    def reporter(self, message: str, share: float = 1.0) -> Callable[[float], None]:
        """Return a progress callback for work that is the first `share` of this stage."""
        return lambda done: self.advance(share * done, message)

    def is_past(self, share: float) -> bool:
        """Return whether this share of the job's timeout has passed."""
        return self.elapsed > share * self._timeout

    def check(self) -> None:
        if self.elapsed > self._timeout:
            raise OutOfTimeError

    def lift_deadline(self) -> None:
        """Remove the deadline, so that a plan found in time is still timed and confirmed."""
        self._timeout = math.inf

    def stage_seconds(self) -> dict[Stage, float]:
        now = time.monotonic()
        self._seconds[self._stage] = self._seconds.get(self._stage, 0) + now - self._entered
        self._entered = now
        return dict(self._seconds)
