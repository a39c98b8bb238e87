"""A goal says what the search minimises, and which limits the result must meet."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Resource = Literal["seconds", "size", "uncovered"]
"""These are the fields of a plan's cost that a goal can minimise."""
LEAST_GAIN = 1.02
"""A model that gains less than this is not worth replacing the original."""


@dataclass(frozen=True, kw_only=True)
class Goal:
    """A goal names the cost to minimise. Under every goal, the job's tolerances limit the loss."""

    name: str
    minimises: Resource
    tie_breaks: Mapping[Resource | Literal["errors"], float]
    """Other costs get these small weights, so the safer or smaller of two equal plans wins."""
    worth_a_trial: float
    """The search ends when no plan is predicted to beat the best one by this share."""
    min_speedup: float = 0.0
    max_size_ratio: float = math.inf
    needs_low_arithmetic: bool = False
    comparative: str
    superlative: str

    @property
    def is_for_speed(self) -> bool:
        return self.minimises == "seconds"

    def is_met(self, *, speedup: float | None, size_ratio: float, computes_low: bool) -> bool:
        """Return whether a plan meets the goal's limits. An unmeasured speedup passes."""
        return (
            (speedup is None or speedup > self.min_speedup)
            and size_ratio < self.max_size_ratio
            and (computes_low or not self.needs_low_arithmetic)
        )
