"""Solve for a plan, try it on the real model, learn from the trial, and solve again."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from narrowcast.metrics.base import Array
from narrowcast.recipes.lowering import Choice
from narrowcast.report import Trial, finite
from narrowcast.search.attribution import attribute
from narrowcast.search.budget import LEAST_BUDGET, Constraints, correct_budgets
from narrowcast.search.solver import Solution, Solver

logger = logging.getLogger("narrowcast")
DEFAULT_TRIALS = 10
_SURPRISE = 2.0
"""A trial that overruns its predicted drift this many times more than others has misjudged ops."""


class Assessment(NamedTuple):
    """An assessment holds a trial's results per constraint. The risks decide if it passes."""

    losses: Array
    risks: Array
    drifts: Array
    worst_samples: list[list[int]]
    """These are the few samples that drifted most, for each constraint."""


class Breakage(NamedTuple):
    cause: str
    samples: Sequence[int]


class Measurement(NamedTuple):
    """A plan either has an assessment or has broken the model."""

    size: int
    assessment: Assessment | None = None
    breakage: Breakage | None = None


class Timing(NamedTuple):
    fp32_ms: float
    speedup: float
    least_speedup: float
    """This is a one-sided 95% lower bound on the speedup."""
    phases_ms: Sequence[Sequence[float]] = ()
    """These are the times of the workload's phases: fp32's, and then the candidate's."""


class Evaluator(Protocol):
    def trial(self, number: int, choices: Sequence[Choice]) -> Measurement: ...

    def drifts(self, choices: Sequence[Choice], samples: Sequence[int]) -> Array:
        """Return the drifts on a few samples, which are infinite if the model breaks."""

    def is_late(self) -> bool:
        """Return whether the job's timeout is near."""


@dataclass
class Candidate:
    solution: Solution
    size: int
    assessment: Assessment | None
    trial: Trial
    risks: Array | None
    """These correct the budgets. A broken plan whose culprits were banned has none."""
    timing: Timing | None = None


class PlanSearch:
    def __init__(
        self,
        solver: Solver,
        constraints: Constraints,
        first_budgets: Array,
        evaluator: Evaluator,
        max_trials: int,
        on_trial: Callable[[Trial], None],
        *,
        fp32_gains: bool = False,
    ) -> None:
        """With `fp32_gains`, the model is already faster than the user's, as after fusions."""
        self._fp32_gains = fp32_gains
        self.solver, self.constraints, self._first_budgets = solver, constraints, first_budgets
        self._evaluator, self._max_trials, self._on_trial = evaluator, max_trials, on_trial
        self.candidates: list[Candidate] = []
        self.banned: dict[Choice, str] = {}

    @property
    def budgets(self) -> Array:
        trials = [(c.solution.cost.errors, c.risks) for c in self.candidates if c.risks is not None]
        return correct_budgets(self._first_budgets, trials, self.constraints)

    def passed(self) -> list[Candidate]:
        """Return the candidates that passed their trial, with the best prediction first."""
        passing = [candidate for candidate in self.candidates if candidate.trial.passed]
        return sorted(passing, key=lambda candidate: self.solver.value(candidate.solution.cost))

    def run(self) -> None:
        while left := self._max_trials - len(self.candidates):
            best = next((candidate.solution for candidate in self.passed()), None)
            # A first plan often just fails, which would leave a short job with nothing.
            last_chance = best is None and (left == 1 or self._evaluator.is_late())
            solution = self.solver.solve(self.budgets * (0.5 if last_chance else 1), self.banned)
            if not self._is_worth_trying(solution, best or self.solver.fp32):
                break
            self._try(solution)
        if not self.passed():
            self._try_fp32()

    def safer_than(self, rejected: Candidate) -> Candidate | None:
        """Find a passing plan with at most half the drift, without a look at held-out samples.

        A plan that just passes its trial often just fails there, and the job would end empty.
        """
        solution = rejected.solution
        while len(self.candidates) < self._max_trials:
            solution = self.solver.solve(solution.cost.errors / 2 + LEAST_BUDGET, self.banned)
            if not self._is_worth_trying(solution, self.solver.fp32):
                break
            if (candidate := self._try(solution)).trial.passed:
                return candidate
        half = np.max(rejected.solution.cost.errors / self.budgets) / 2
        safer = (c for c in self.passed() if np.max(c.solution.cost.errors / self.budgets) < half)
        return next(safer, None) or self._try_fp32()

    @property
    def _allows_fp32(self) -> bool:
        return all(own[0].allowed for own in self.solver.problem.options.values())

    def _try_fp32(self) -> Candidate | None:
        """Try the plan that lowers nothing, once, if it may be of use."""
        is_new = all(candidate.solution.choices for candidate in self.candidates)
        if not (self._fp32_gains and self._allows_fp32 and is_new):
            return None
        candidate = self._try(self.solver.fp32)
        return candidate if candidate.trial.passed else None

    def _is_worth_trying(self, solution: Solution, best: Solution) -> bool:
        problem, value = self.solver.problem, self.solver.value
        if any(candidate.solution.picks == solution.picks for candidate in self.candidates):
            return False
        if best is self.solver.fp32 and not self._allows_fp32:
            return True  # a rule forbids fp32, so any plan is a step forward
        enough = (1 - problem.goal.worth_a_trial) * value(best.cost)
        return bool(solution.choices) and value(solution.cost) < enough

    def _try(self, solution: Solution) -> Candidate:
        number, started = len(self.candidates) + 1, time.monotonic()
        measured = self._evaluator.trial(number, solution.choices)
        trial = self._record(number, solution, measured, time.monotonic() - started)
        outcome = "passed" if trial.passed else "failed"
        logger.info("trial %d %s: %s", number, outcome, trial.note or f"loss {trial.loss or 0:.3g}")
        self._on_trial(trial)
        risks = None if measured.assessment is None else measured.assessment.risks
        self.candidates.append(
            candidate := Candidate(solution, measured.size, measured.assessment, trial, risks)
        )
        if measured.breakage is not None:
            self._ban_culprits(candidate, measured.breakage)
        elif not trial.passed and not self._evaluator.is_late():
            self._revise_errors()
        return candidate

    def _ban_culprits(self, broken: Candidate, breakage: Breakage) -> None:
        """Find and ban the choices that broke the model, which a smaller budget might keep."""

        def harm(part: Sequence[Choice]) -> Array:
            runs = np.isfinite(self._evaluator.drifts(part, breakage.samples)).all()
            return np.array(0 if runs else np.inf)

        harms = attribute([broken.solution.choices], harm, np.ones(1), self._evaluator.is_late)
        reason = f"in trial {broken.trial.number}, {breakage.cause}"
        self.banned |= {choice: reason for choice in harms if harms[choice]}
        if not any(harms.values()):  # the fault did not come again, so only caution can help
            broken.risks = 2 * self.constraints.tolerances

    def _revise_errors(self) -> None:
        """Charge a surprising drift to the ops that cause it, or all others would pay for it."""
        measured = [(c.solution, c.assessment) for c in self.candidates if c.assessment]
        *earlier, overrun = (a.drifts / (s.cost.errors + LEAST_BUDGET) for s, a in measured)
        solution, found = measured[-1]
        surprise = overrun / (np.min(earlier, axis=0).clip(min=1) if earlier else 1)
        place = int(np.argmax(surprise * (found.risks > self.constraints.tolerances)))
        if not surprise[place] > _SURPRISE:
            return

        def excess(part: Sequence[Choice]) -> Array:
            drifts = self._evaluator.drifts(part, found.worst_samples[place])
            return np.asarray((drifts - self.solver.only(set(part)).cost.errors)[[place]])

        logger.info("the trial drifted far more than predicted: probing its worst samples")
        if not 0 < (total := excess(solution.choices))[0] < np.inf:
            return
        # A part of the plan may break the model although the whole does not.
        blame = attribute(
            [solution.choices],
            lambda part: np.minimum(excess(part), total),
            total,
            self._evaluator.is_late,
        )
        unexplained, whole = (found.drifts - solution.cost.errors).clip(min=0), sum(blame.values())
        self.solver.add_errors({c: unexplained * own / whole for c, own in blame.items()})
        for each in self.candidates:
            each.solution = self.solver.evaluate(each.solution.picks)

    def _record(
        self, number: int, solution: Solution, measured: Measurement, seconds: float
    ) -> Trial:
        found, constraints = measured.assessment, self.constraints
        worst = 0 if found is None else constraints.worst_bucket(found.risks)
        precisions = Counter(
            "fp32" if option.choice is None else option.choice.recipe.precision
            for op, option in solution.picks.items()
            if len(self.solver.problem.options[op]) > 1
        )
        return Trial(
            number=number,
            predicted_loss=finite(
                constraints.predicted_losses(solution.cost.errors, self.budgets)[worst]
            ),
            loss=None if found is None else finite(found.losses[worst]),
            loss_upper=None if found is None else finite(found.risks[worst]),
            passed=found is not None and bool(np.all(found.risks <= constraints.tolerances)),
            size_bytes=measured.size,
            precisions=dict(precisions),
            seconds=seconds,
            note="" if measured.breakage is None else measured.breakage.cause,
        )
