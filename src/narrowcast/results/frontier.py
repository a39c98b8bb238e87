"""Trace accuracy against cost, through the trials and the solver's predictions around them."""

import numpy as np

from narrowcast.report import FrontierPoint
from narrowcast.search.loop import Candidate, PlanSearch
from narrowcast.search.solver import Cost

_SWEEP = np.geomspace(1 / 64, 16, 11)
"""The frontier is predicted at these multiples of the tolerance."""


def trace_frontier(search: PlanSearch, winner: Candidate | None) -> list[FrontierPoint]:
    """Return the trials and predicted points, scaled to match the chosen plan's measurements."""
    measured = [candidate for candidate in search.candidates if candidate.assessment is not None]
    anchor = winner or next(iter(measured[::-1]), None)
    if anchor is None or anchor.assessment is None:
        return []
    solver, constraints, budgets = search.solver, search.constraints, search.budgets
    fp32, known = solver.fp32.cost, anchor.solution.cost
    place = constraints.worst_bucket(anchor.assessment.risks)
    tolerance, power = constraints.tolerances[place], constraints.powers[place]
    risk, loss = anchor.assessment.risks[place], anchor.assessment.losses[place]
    loss = loss if loss > risk / 4 else risk / 2  # a count's luck says little about other plans

    def predicted(cost: Cost) -> FrontierPoint:
        growth = (cost.errors[place] / max(known.errors[place], 1e-300)) ** power
        speedup = None
        if anchor.timing and anchor.timing.speedup > 1 and known.seconds < fp32.seconds:
            saved = (1 - 1 / anchor.timing.speedup) * (fp32.seconds - cost.seconds)
            speedup = 1 / max(1 - saved / (fp32.seconds - known.seconds), 0.05)
        return FrontierPoint(
            loss=loss * growth,
            tolerance=risk * growth,
            speedup=speedup,
            size_ratio=(anchor.size + cost.size - known.size) / solver.problem.model_bytes,
            coverage=solver.coverage(cost),
            measured=False,
        )

    points: list[FrontierPoint] = []
    for multiple in _SWEEP if tolerance and known.errors[place] else []:
        point = predicted(solver.relax(budgets * multiple ** (1 / constraints.powers)))
        if np.isfinite(point.loss) and (not points or point.loss > 1.1 * points[-1].loss):
            points.append(point)
    for candidate in measured:
        trial = candidate.trial
        if trial.loss is not None and trial.loss_upper is not None:
            points.append(
                FrontierPoint(
                    loss=trial.loss,
                    tolerance=trial.loss_upper,
                    speedup=candidate.timing.speedup if candidate.timing else None,
                    size_ratio=candidate.size / solver.problem.model_bytes,
                    coverage=solver.coverage(candidate.solution.cost),
                    measured=True,
                    chosen=candidate is winner,
                    trial=trial.number,
                )
            )
    return sorted(points, key=lambda point: point.loss)
