"""Define what the search asks about a plan, and what it is told."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from narrowcast.metrics.base import Array
from narrowcast.recipes.lowering import Choice

_SETTLED = 1.1
"""A speedup whose bounds are further apart than this factor is not known well."""


class Assessment(NamedTuple):
    """An assessment holds a trial's results per constraint. The risks decide if it passes."""

    losses: Array
    risks: Array
    drifts: Array
    worst_samples: list[list[int]]
    """These are the few samples that drifted most, for each constraint."""


class Breakage(NamedTuple):
    cause: str
    samples: Sequence[int]


class Measurement(NamedTuple):
    """A plan either has an assessment or has broken the model."""

    size: int
    assessment: Assessment | None = None
    breakage: Breakage | None = None


class Timing(NamedTuple):
    fp32_ms: float
    speedup: float
    least_speedup: float
    most_speedup: float
    """These two are one-sided 95% bounds on the speedup."""
    phases_ms: Sequence[Sequence[float]] = ()
    """These are the times of the workload's phases: fp32's, and then the candidate's."""
    waiting: float = 0.0
    """This share of the time went by while other work had the processor."""

    @property
    def tuned_ms(self) -> float:
        return self.fp32_ms / self.speedup

    @property
    def is_settled(self) -> bool:
        return math.isclose(self.least_speedup, self.most_speedup, rel_tol=1 - 1 / _SETTLED)


class Evaluator(Protocol):
    def trial(self, number: int, choices: Sequence[Choice]) -> Measurement: ...

    def favour(self, choices: Sequence[Choice]) -> None:
        """Keep what was built for this plan, the best so far, while others are built."""

    def size(self, choices: Sequence[Choice]) -> int: ...

    def timing(self, choices: Sequence[Choice]) -> Timing | None:
        """Time a plan against fp32, once. Return None if times mean nothing here, or it fails."""

    def drifts(self, choices: Sequence[Choice], samples: Sequence[int]) -> Array:
        """Return the drifts on a few samples, which are infinite if the model breaks."""

    @property
    def spare_probes(self) -> int:
        """Return how many calls of `drifts` it is worth to explain a trial's surprise."""

    def is_late(self) -> bool:
        """Return whether the job's timeout is near."""
