"""Aim for the smallest model within the tolerance."""

from narrowcast.goals.base import LEAST_GAIN, Goal

SIZE = Goal(
    name="size",
    summary="The smallest model within the tolerance.",
    minimises="size",
    tie_breaks={"errors": 0.002},  # no time counts, so every run gives the same plan
    worth_a_trial=0.01,
    max_size_ratio=1 / LEAST_GAIN,
    comparative="smaller",
    superlative="the smallest",
)
