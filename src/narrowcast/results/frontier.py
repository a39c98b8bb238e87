"""Trace accuracy against cost, through the trials and the solver's plans around them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from narrowcast.recipes.lowering import Choice
from narrowcast.report import FrontierPoint
from narrowcast.search.loop import Finalist, PlanSearch
from narrowcast.search.solver import Solution
from narrowcast.spec import Plan

_SWEEP = np.geomspace(1 / 64, 16, 11)
"""The frontier is predicted at these multiples of the tolerance."""


def trace_frontier(
    search: PlanSearch,
    winner: Finalist | None,
    fp32_bytes: int,
    plan_of: Callable[[Sequence[Choice]], Plan],
) -> list[FrontierPoint]:
    """Return the trials and predicted points, scaled to match the chosen plan's measurements."""
    measured = [candidate for candidate in search.candidates if candidate.assessment is not None]
    anchor = next((c for c in measured if c is winner), measured[-1] if measured else None)
    if anchor is None or anchor.assessment is None:
        return []
    solver, constraints, forecast = search.solver, search.constraints, search.forecast_from(anchor)
    place = constraints.worst_bucket(anchor.assessment.risks)
    known, power = anchor.solution.cost.errors[place], constraints.powers[place]
    risk, loss = anchor.assessment.risks[place], anchor.assessment.losses[place]
    loss = loss if loss > risk / 4 else risk / 2  # a count's luck says little about other plans

    def predicted(solution: Solution) -> FrontierPoint:
        growth = (solution.cost.errors[place] / known) ** power
        size, speedup = forecast.footprint(solution.cost)
        return FrontierPoint(
            loss=loss * growth,
            tolerance=risk * growth,
            speedup=speedup if anchor.timing else None,
            size_ratio=size / fp32_bytes,
            coverage=solver.coverage(solution.cost),
            measured=False,
            plan=plan_of(solution.choices),
        )

    points: list[FrontierPoint] = []
    for solution in _sweep(search) if constraints.tolerances[place] and known else []:
        point, is_tried = (
            predicted(solution),
            any(c.solution.picks == solution.picks for c in measured),
        )
        is_apart = not points or point.loss > 1.1 * points[-1].loss
        if solution.choices and np.isfinite(point.loss) and is_apart and not is_tried:
            points.append(point)
    for candidate in measured:
        trial = candidate.trial
        if trial.loss is not None and trial.loss_upper is not None:
            points.append(
                FrontierPoint(
                    loss=trial.loss,
                    tolerance=trial.loss_upper,
                    speedup=candidate.speedup,
                    size_ratio=candidate.size / fp32_bytes,
                    coverage=candidate.coverage,
                    measured=True,
                    chosen=candidate is winner,
                    trial=trial.number,
                    plan=plan_of(candidate.solution.choices),
                )
            )
    return sorted(points, key=lambda point: point.loss)


def _sweep(search: PlanSearch) -> list[Solution]:
    """Solve for looser and tighter tolerances. Where the loss was the goal, its limit gives way."""
    demands = replace(search.demands(search.budgets), binds=True)
    if search.goal.needs_limits:
        first, *others = search.limits.resources
        caps = {resource: demands.caps[resource] for resource in others}
        demands = replace(demands, goal=search.goal.towards(first), caps=caps)
    scaled = (demands.budgets * times ** (1 / search.constraints.powers) for times in _SWEEP)
    return [search.solver.solve(replace(demands, budgets=each), roughly=True) for each in scaled]
