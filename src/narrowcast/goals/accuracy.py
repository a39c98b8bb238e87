"""Aim for the least loss within the job's limits on size and speed."""

from narrowcast.goals.base import Goal

ACCURACY = Goal(
    name="accuracy",
    summary="The least loss within a size or a speed-up.",
    minimises="errors",
    tie_breaks={},
    worth_a_trial=0.01,
    comparative="nearer to the limits",
    superlative="the most accurate",
)
