"""Solve for a plan, try it on the real model, learn from the trial, and solve again."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat

import numpy as np

from narrowcast.goals.base import Goal
from narrowcast.metrics.base import Array
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import Op
from narrowcast.report import Trial, finite
from narrowcast.search.attribution import attribute
from narrowcast.search.budget import LEAST_BUDGET, Constraints, correct_budgets
from narrowcast.search.evaluator import Assessment, Breakage, Evaluator, Measurement, Timing
from narrowcast.search.limits import Footprint, Forecast, Limits
from narrowcast.search.solver import Demands, Solution, Solver

logger = logging.getLogger("narrowcast")
DEFAULT_TRIALS = 10
_SURPRISE = 2.0
"""A trial that overruns its predicted drift this many times more than others has misjudged ops."""
_MOST_CORRECTIONS = 4
_MOST_REACHES, _RESOLVED = 2, 100
"""So many further trials go to the limits, with the cheapest plan at so many times the budgets."""
_FIRST_STEP_BACK = 0.75
_NEARER = 0.01
"""A plan that still misses a limit must come this much nearer to it to be worth a trial."""


@dataclass(frozen=True)
class Aim:
    goal: Goal
    constraints: Constraints
    limits: Limits
    max_trials: int
    fp32_may_do: bool = False
    """The model may be worth delivering with nothing lowered, as after fusions."""
    start: Mapping[Op, Choice | None] = field(default_factory=dict)
    """The first trial makes these choices, and later ones change no more than pays."""
    is_exact: bool = False
    """That trial is the only one. The goal decides for the ops that `start` leaves out."""
    start_was_rejected: bool = False


@dataclass
class Finalist:
    solver: Solver
    solution: Solution
    size: int
    timing: Timing | None = field(default=None, kw_only=True)

    @property
    def speedup(self) -> float | None:
        return None if self.timing is None else self.timing.speedup

    @property
    def coverage(self) -> float:
        return self.solver.coverage(self.solution.cost)


@dataclass
class Candidate(Finalist):
    assessment: Assessment | None
    trial: Trial
    risks: Array | None
    """These correct the budgets. A broken plan whose culprits were banned has none."""


class PlanSearch:
    def __init__(
        self,
        solver: Solver,
        aim: Aim,
        first_budgets: Array,
        evaluator: Evaluator,
        on_trial: Callable[[Trial], None],
    ) -> None:
        self.solver, self.goal, self.constraints = solver, aim.goal, aim.constraints
        self.given_limits, self.limits = aim.limits, aim.limits.apart_from(aim.goal.minimises)
        self._aim, self._first_budgets = aim, first_budgets
        self._evaluator, self._on_trial = evaluator, on_trial
        self._start = {
            op: option
            for op, choice in aim.start.items()
            for option in solver.problem.options[op]
            if option.choice is choice
        }
        self.forecast = Forecast.of_fp32(solver.fp32.cost, solver.problem.model_bytes)
        self._footprints: dict[frozenset[Choice], Footprint] = {}
        self._steps_back = chain([_FIRST_STEP_BACK], repeat(0.5))
        self.candidates: list[Candidate] = []
        self.banned: dict[Choice, str] = {}
        self.ran_out = False
        """The trials were used up before one had passed."""

    @property
    def budgets(self) -> Array:
        trials = [(c.solution.cost.errors, c.risks) for c in self.candidates if c.risks is not None]
        return correct_budgets(self._first_budgets, trials, self.constraints)

    def demands(self, budgets: Array) -> Demands:
        caps = self.limits.caps(self.forecast)
        kept = {} if self._aim.is_exact else self._start
        return Demands(self.goal, budgets, self.constraints.binds, caps, self.banned, kept=kept)

    def forecast_from(self, anchor: Finalist | None) -> Forecast:
        forecast = self.forecast
        return (
            forecast.after(anchor.solution.cost, anchor.size, anchor.timing) if anchor else forecast
        )

    def passed(self) -> list[Candidate]:
        """Return the candidates that passed their trial: nearest the limits, and then cheapest."""
        passing = [candidate for candidate in self.candidates if candidate.trial.passed]
        return sorted(passing, key=lambda candidate: self._rank(candidate.solution))

    def run(self) -> None:
        if self._aim.start or self._aim.is_exact:
            self._try_start()
        if self._aim.is_exact:
            return
        while left := self._aim.max_trials - len(self.candidates):
            best = next((candidate.solution for candidate in self.passed()), None)
            # A first plan often just fails, which would leave a short job with nothing.
            last_chance = best is None and (left == 1 or self._evaluator.is_late())
            solution = self._propose(self.budgets * (0.5 if last_chance else 1))
            if not self._is_worth_trying(solution, best or self.solver.fp32):
                break
            self._try(solution)
        self.ran_out = not left and not self.passed()
        self._reach_limits()
        if not self.passed():
            self._try_fp32()

    def misses(self, candidate: Candidate, limits: Limits) -> bool:
        predicted = self.forecast.footprint(candidate.solution.cost).speedup
        return bool(limits.shortfall(Footprint(candidate.size, candidate.speedup or predicted)))

    def _reach_limits(self) -> None:
        """If no passing plan meets the limits, try the safest that does, whatever it may lose.

        Far from the trials, predictions are poor: it may pass, or else it shows what it takes.
        """
        limits = self.given_limits
        for _ in range(_MOST_REACHES if limits.resources else 0):
            if not all(self.misses(each, limits) for each in self.passed()):
                return
            if (best := next(iter(self.passed()), None)) is not None and limits.speedup:
                self._weigh(best.solution)
            goal, caps = replace(self.goal, tie_breaks={}), limits.caps(self.forecast)
            demands = Demands(
                goal.towards(limits.resources[0]), self.budgets, False, {}, self.banned
            )
            # The solver clips errors far over their budgets, and could then not tell them apart.
            scale = np.max(self.solver.solve(demands, roughly=True).cost.errors / self.budgets)
            budgets = self.budgets * np.nan_to_num(max(scale / _RESOLVED, 1), posinf=1)
            safest = replace(demands, goal=goal.towards("errors"), budgets=budgets, caps=caps)
            solution = self.solver.solve(safest)
            is_new = all(each.solution.picks != solution.picks for each in self.candidates)
            if not is_new or limits.shortfall(self.forecast.footprint(solution.cost)):
                return
            self._weigh(solution)
            self._try(solution)

    def _try_start(self) -> None:
        """Learn from a given plan's trial what this model tolerates."""
        first = self._try(self.solver.solve(Demands(self.goal, self.budgets, fixed=self._start)))
        if self._aim.start_was_rejected and first.trial.passed:
            note = "the held-out samples had rejected it"
            first.trial = first.trial.model_copy(update={"passed": False, "note": note})
            first.risks = self.constraints.tolerances / _FIRST_STEP_BACK
            self._on_trial(first.trial)

    def safer_than(self, rejected: Candidate) -> Candidate | None:
        """Find a passing plan with less drift, without a look at held-out samples.

        A plan that just passes its trial often just fails there, so the first step back is small.
        """
        if self._aim.is_exact:
            return None
        solution, step = rejected.solution, next(self._steps_back)
        while len(self.candidates) < self._aim.max_trials:
            solution = self._propose(solution.cost.errors * step + LEAST_BUDGET)
            if not self._is_worth_trying(solution, self.solver.fp32):
                break
            if (candidate := self._try(solution)).trial.passed:
                return candidate
        most = np.max(rejected.solution.cost.errors / self.budgets) * step
        safer = (c for c in self.passed() if np.max(c.solution.cost.errors / self.budgets) < most)
        return next(safer, None) or self._try_fp32()

    def _propose(self, budgets: Array) -> Solution:
        """Solve, and correct the plan by its real size and speed, which cost less than a trial."""
        best = solution = self.solver.solve(self.demands(budgets))
        for _ in range(_MOST_CORRECTIONS if self.limits.resources else 0):
            self._weigh(solution)
            best = min(best, solution, key=self._rank)
            solution = self.solver.solve(self.demands(budgets))
            if not self._is_better(solution, best):
                break
        return best

    def _weigh(self, solution: Solution) -> None:
        size = self._evaluator.size(solution.choices)
        timing = self._evaluator.timing(solution.choices) if self.limits.speedup else None
        self.forecast = self.forecast.after(solution.cost, size, timing)
        self._footprints[frozenset(solution.choices)] = Footprint(size, timing and timing.speedup)

    def _rank(self, solution: Solution) -> tuple[float, float]:
        """Return by how much a plan misses the limits, and then what the goal minimises."""
        cost = solution.cost
        footprint = self._footprints.get(frozenset(solution.choices), self.forecast.footprint(cost))
        amounts = {
            "seconds": cost.seconds,
            "size": footprint.size,
            "uncovered": cost.uncovered,
            "errors": float(np.mean(cost.errors / self._first_budgets)),
        }
        return self.limits.shortfall(footprint), amounts[self.goal.minimises]

    def _is_better(self, solution: Solution, best: Solution) -> bool:
        (short, value), (best_short, best_value) = self._rank(solution), self._rank(best)
        if short < best_short and (not short or best_short - short > _NEARER):
            return True
        return short <= best_short and value < (1 - self.goal.worth_a_trial) * best_value

    @property
    def _allows_fp32(self) -> bool:
        return all(own[0].allowed for own in self.solver.problem.options.values())

    def _try_fp32(self) -> Candidate | None:
        """Try the plan that lowers nothing, once, if it may be of use."""
        is_new = all(candidate.solution.choices for candidate in self.candidates)
        if not (self._aim.fp32_may_do and self._allows_fp32 and is_new):
            return None
        candidate = self._try(self.solver.fp32)
        return candidate if candidate.trial.passed else None

    def _is_worth_trying(self, solution: Solution, best: Solution) -> bool:
        if any(candidate.solution.picks == solution.picks for candidate in self.candidates):
            return False
        if best is self.solver.fp32 and not self._allows_fp32:
            return True  # a rule forbids fp32, so any plan is a step forward
        return bool(solution.choices) and self._is_better(solution, best)

    def _try(self, solution: Solution) -> Candidate:
        number, started = len(self.candidates) + 1, time.monotonic()
        measured = self._evaluator.trial(number, solution.choices)
        trial = self._record(number, solution, measured, time.monotonic() - started)
        outcome = "passed" if trial.passed else "failed"
        logger.info("trial %d %s: %s", number, outcome, trial.note or f"loss {trial.loss or 0:.3g}")
        self._on_trial(trial)
        risks = None if measured.assessment is None else measured.assessment.risks
        candidate = Candidate(
            self.solver, solution, measured.size, measured.assessment, trial, risks
        )
        self.candidates.append(candidate)
        if trial.passed:
            self._evaluator.favour(self.passed()[0].solution.choices)
        elif measured.breakage is not None:
            self._ban_culprits(candidate, measured.breakage)
        elif not self._evaluator.is_late():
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
        place = int(np.argmax(surprise * self.constraints.exceeded(found.risks)))
        if not surprise[place] > _SURPRISE:
            return

        def excess(part: Sequence[Choice]) -> Array:
            drifts = self._evaluator.drifts(part, found.worst_samples[place])
            return np.asarray((drifts - self.solver.only(set(part)).cost.errors)[[place]])

        logger.info("the trial erred far more than predicted: probing its worst samples")
        if not 0 < (total := excess(solution.choices))[0] < np.inf:
            return
        # A part of the plan may break the model although the whole does not.
        blame = attribute(
            [solution.choices],
            lambda part: np.minimum(excess(part), total),
            total,
            self._evaluator.is_late,
            self._evaluator.spare_probes,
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
            passed=found is not None and not constraints.exceeded(found.risks).any(),
            size_bytes=measured.size,
            precisions=dict(precisions),
            seconds=seconds,
            note="" if measured.breakage is None else measured.breakage.cause,
        )
