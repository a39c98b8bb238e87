"""Run as much arithmetic in low precision as the tolerance allows (classic mixed precision)."""

from narrowcast.goals.base import Goal

COVERAGE = Goal(
    name="coverage",
    summary="The most arithmetic in low precision.",
    minimises="uncovered",
    tie_breaks={"seconds": 1e-3, "size": 1e-4, "errors": 1e-5},
    worth_a_trial=0.0005,
    needs_low_arithmetic=True,
    comparative="lower in precision",
    superlative="a low-precision",
)
