"""Correct how much predicted drift each constraint may spend, from the trials so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.metrics.base import Array
from narrowcast.metrics.requirements import Requirement

LEAST_BUDGET = 1e-30
_AIM = 0.95
"""Budgets aim just below the tolerance, or the next trial would fail about half of the time."""
_LEAST_ROOM = 0.01
"""This bounds how far one trial cuts a budget, so an unbounded risk does not end the search."""


@dataclass(frozen=True)
class Constraints:
    """Each requirement must hold in each bucket. The arrays have an entry for each such pair."""

    tolerances: Array
    powers: Array
    """The loss grows as the drift to this power."""
    buckets: int
    binds: Array | bool = True

    @classmethod
    def of(cls, requirements: Sequence[Requirement], buckets: int) -> "Constraints":
        rows = [(each.tolerance, each.metric.drift_power, each.binds) for each in requirements]
        tolerances, powers, binds = np.repeat(rows, buckets, axis=0).T
        return cls(tolerances, powers, buckets, binds > 0)

    def __len__(self) -> int:
        return len(self.tolerances)

    def exceeded(self, risks: Array) -> Array:
        return np.asarray((risks > self.tolerances) & self.binds)

    def worst_bucket(self, risks: Array) -> int:
        """Return the index of the bucket in which the main requirement's risk is greatest."""
        return int(risks[: self.buckets].argmax())

    def predicted_losses(self, errors: Array, budgets: Array) -> Array:
        return np.asarray(self.tolerances * (errors / budgets) ** self.powers)


def correct_budgets(
    first: Array, trials: Sequence[tuple[Array, Array]], constraints: Constraints
) -> Array:
    """Find the predicted drifts at which the risks meet the tolerances, from the trials' own."""
    budgets, binds = first.copy(), np.broadcast_to(constraints.binds, first.shape)
    for place in np.flatnonzero(binds):
        power, tolerance = constraints.powers[place], constraints.tolerances[place]
        points = [(errors[place] ** power, risks[place]) for errors, risks in trials]
        if telling := [(drift, risk) for drift, risk in points if drift > 0 and risk > 0]:
            budgets[place] = _next_drift(telling, tolerance) ** (1 / power)
    return np.asarray(budgets.clip(min=LEAST_BUDGET))


def _next_drift(points: Sequence[tuple[float, float]], tolerance: float) -> float:
    """Aim between the most cautious trial that failed, and the boldest below it that passed."""
    aim = _AIM * tolerance
    high, high_risk = min((p for p in points if p[1] > tolerance), default=(math.inf, math.inf))
    passed = [(drift, risk) for drift, risk in points if risk <= tolerance and drift < high]
    if not passed:
        return high * max(aim / high_risk, _LEAST_ROOM)
    low, low_risk = max(passed)
    scaled = low * aim / low_risk
    if high == math.inf:
        return scaled
    between = low + (high - low) * (aim - low_risk) / (high_risk - low_risk)
    # A risk that has run away says little about where it passed the tolerance.
    return min(scaled, max(between, math.sqrt(low * high)))
