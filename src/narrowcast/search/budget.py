"""Correct how much predicted drift each constraint may spend, from the trials so far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.metrics.base import Array
from narrowcast.metrics.requirements import Requirement

LEAST_BUDGET = 1e-30
_AIM = 0.92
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

    def exceeded(self, risks: Array) -> Array:
        return np.asarray((risks > self.tolerances) & self.binds)

    def worst_bucket(self, risks: Array) -> int:
        """Return the index of the bucket in which the main requirement's risk is greatest."""
        return int(risks[: self.buckets].argmax())

    def predicted_losses(self, errors: Array, budgets: Array) -> Array:
        return np.asarray(self.tolerances * (errors / budgets) ** self.powers)


def correct_budgets(
    first: Array, trials: Iterable[tuple[Array, Array]], constraints: Constraints
) -> Array:
    """Rescale budgets by each trial's predicted drifts and measured risks. The latest counts."""
    budgets, ceiling = first, np.full_like(first, np.inf)
    for errors, risks in trials:
        is_telling = (errors > 0) & (risks > 0)
        room = np.maximum(constraints.tolerances / np.where(is_telling, risks, 1), _LEAST_ROOM)
        budgets = np.where(is_telling, _AIM * errors * room ** (1 / constraints.powers), budgets)
        # One lucky pass must not lead back to a plan as bold as one that has failed.
        failed = is_telling & constraints.exceeded(risks)
        ceiling = np.where(failed, np.minimum(ceiling, _AIM * errors), ceiling)
    return np.asarray(np.minimum(budgets, ceiling).clip(min=LEAST_BUDGET))
