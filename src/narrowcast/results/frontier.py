"""The trade of accuracy against cost: the trials, and the solver's predictions around them."""

import numpy as np

from narrowcast.pipeline.prepare import Study
from narrowcast.report import FrontierPoint
from narrowcast.search.loop import Candidate, Verifier
from narrowcast.search.solver import Cost, Solver

_SWEEP = np.geomspace(1 / 64, 16, 11)
"""Multiples of the tolerance."""


def trace_frontier(
    study: Study, solver: Solver, verifier: Verifier, winner: Candidate | None
) -> list[FrontierPoint]:
    """Predictions are scaled so that they pass through the chosen plan's measurements."""
    measured = [candidate for candidate in verifier.candidates if candidate.assessment is not None]
    anchor = winner or next(iter(measured[::-1]), None)
    if anchor is None or anchor.assessment is None:
        return []
    fp32, known = solver.fp32.cost, anchor.solution.cost
    place = int(anchor.assessment.risks[: len(study.buckets)].argmax())
    tolerance, power = verifier.tolerances[place], verifier.powers[place]
    risk, loss = anchor.assessment.risks[place], anchor.assessment.losses[place]
    loss = loss if loss > risk / 4 else risk / 2  # a count's luck says little about other plans

    def predicted(cost: Cost) -> FrontierPoint:
        growth = (cost.errors[place] / max(known.errors[place], 1e-300)) ** power
        speedup = None
        if anchor.speedup is not None and anchor.speedup > 1 and known.seconds < fp32.seconds:
            saved = (1 - 1 / anchor.speedup) * (fp32.seconds - cost.seconds)
            speedup = 1 / max(1 - saved / (fp32.seconds - known.seconds), 0.05)
        return FrontierPoint(
            loss=loss * growth,
            tolerance=risk * growth,
            speedup=speedup,
            size_ratio=(anchor.size + cost.size - known.size) / study.original.size,
            coverage=coverage_of(cost, solver),
            measured=False,
        )

    points: list[FrontierPoint] = []
    for multiple in _SWEEP if tolerance and known.errors[place] else []:
        point = predicted(solver.relax(verifier.budgets * multiple ** (1 / verifier.powers)))
        if np.isfinite(point.loss) and (not points or point.loss > 1.1 * points[-1].loss):
            points.append(point)
    for candidate in measured:
        trial = candidate.trial
        if trial.loss is not None and trial.loss_upper is not None:
            points.append(
                FrontierPoint(
                    loss=trial.loss,
                    tolerance=trial.loss_upper,
                    speedup=candidate.speedup,
                    size_ratio=candidate.size / study.original.size,
                    coverage=coverage_of(candidate.solution.cost, solver),
                    measured=True,
                    chosen=candidate is winner,
                    trial=trial.number,
                )
            )
    return sorted(points, key=lambda point: point.loss)


def coverage_of(cost: Cost, solver: Solver) -> float:
    return float(np.clip(solver.fp32.cost.work - cost.work, 0, 1))
