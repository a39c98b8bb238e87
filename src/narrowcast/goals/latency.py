"""Aim for the fastest model within the tolerance."""

from narrowcast.goals.base import LEAST_GAIN, Goal

LATENCY = Goal(
    name="latency",
    summary="The fastest model within the tolerance.",
    minimises="seconds",
    tie_breaks={"size": 0.005, "errors": 0.005},
    worth_a_trial=0.01,
    min_speedup=LEAST_GAIN,
    comparative="faster",
    superlative="the fastest",
)
