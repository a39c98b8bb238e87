"""A goal says what the search minimises, and how much the result must gain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

Resource = Literal["seconds", "size", "uncovered", "errors"]
"""These are the fields of a plan's cost that a goal can minimise."""
LEAST_GAIN = 1.02
"""A model that gains less than this is not worth replacing the original."""


@dataclass(frozen=True, kw_only=True)
class Goal:
    """A goal names the cost to minimise, within the job's tolerances and limits."""

    name: str
    summary: str = ""
    minimises: Resource
    tie_breaks: Mapping[Resource, float]
    """Other costs get these small weights, so the safer or smaller of two equal plans wins."""
    worth_a_trial: float
    """The search ends when no plan is predicted to beat the best one by this share."""
    min_speedup: float = 0.0
    max_size_ratio: float = math.inf
    needs_low_arithmetic: bool = False
    comparative: str
    superlative: str

    @property
    def needs_limits(self) -> bool:
        """Return whether only a limit on size or speed gives a reason to lower anything."""
        return self.minimises == "errors"

    def towards(self, resource: Resource) -> "Goal":
        """Return a goal that minimises another cost, to ask what else a job could reach."""
        if resource == self.minimises:
            return self
        return replace(self, minimises=resource, tie_breaks={"errors": 0.002})

    def is_met(self, *, speedup: float | None, size_ratio: float, computes_low: bool) -> bool:
        """Return whether a plan gains enough to be used. An unmeasured speedup passes."""
        return (
            (speedup is None or speedup > self.min_speedup)
            and size_ratio < self.max_size_ratio
            and (computes_low or not self.needs_low_arithmetic)
        )
