"""Step 8: tries plans on the real model, and corrects the budgets by what they show."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.measure.group_probes import GroupProber, find_culprit
from narrowcast.measure.probe_samples import ProbeBatch
from narrowcast.measure.risk import Assessment, assess
from narrowcast.measure.runner import Files, write_drafts
from narrowcast.measure.scoring import BrokenOutputError, Examiner
from narrowcast.metrics.base import Array
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.report import Trial
from narrowcast.runtime.sessions import RUNTIME_FAULTS, explain_fault
from narrowcast.runtime.threads import parallel_map
from narrowcast.search.solver import Solution, Solver

logger = logging.getLogger("narrowcast")
_DEFAULT_TRIALS = 10
_WORTH_A_TRIAL = {"latency": 0.015, "size": 0.005, "coverage": 0.0005}
"""The predicted gain over the best plan so far."""
_AIM = 0.92
CLOSE = 1.15
"""A plan priced this near the best one may be the faster one when it is timed whole."""
_HALVINGS = 10
_SURPRISE = 1.4
"""A trial that overruns its prediction by this much more than others holds a misjudged op."""


@dataclass
class Candidate:
    solution: Solution
    files: Files
    """Drafts that run here: under emulation, the twin."""
    size: int
    assessment: Assessment | None
    trial: Trial
    speedup: float | None = None
    is_faster: bool = False

    @property
    def overrun(self) -> Array:
        """The measured drift over the predicted one."""
        assert self.assessment is not None
        return np.asarray(self.assessment.drifts / np.maximum(self.solution.cost.errors, 1e-300))


class Verifier:
    def __init__(
        self,
        study: Study,
        context: Context,
        solver: Solver,
        examiner: Examiner,
        budgets: Array,
        calibrated: Collection[int],
        samples: Sequence[ProbeBatch],
    ) -> None:
        self._study, self.context, self.solver = study, context, solver
        self._examiner, self._calibrated = examiner, calibrated
        self._samples = samples
        self._investigated: set[int] = set()
        self.budgets = budgets
        self.candidates: list[Candidate] = []
        self.banned: dict[Choice, str] = {}
        buckets = len(study.buckets)
        self.tolerances = np.repeat([each.tolerance for each in study.requirements], buckets)
        self.powers = np.repeat([each.metric.drift_power for each in study.requirements], buckets)

    @property
    def trials_left(self) -> int:
        return (self._study.spec.max_trials or _DEFAULT_TRIALS) - len(self.candidates)

    def passed(self) -> list[Candidate]:
        """Best first, by the predicted objective."""
        passing = [candidate for candidate in self.candidates if candidate.trial.passed]
        return sorted(passing, key=lambda candidate: self.solver.value(candidate.solution.cost))

    def search(self) -> None:
        for _ in range(3 * self.trials_left):  # a plan that was tried already costs no trial
            if not self.trials_left:
                return
            best = next((candidate.solution for candidate in self.passed()), None)
            last_chance = best is None and (self.trials_left == 1 or self._is_late())
            solution = self.solver.solve(self.budgets * (0.5 if last_chance else 1), self.banned)
            if not self._improves(solution, best or self.solver.fp32):
                break
            if self._was_tried(solution):
                self.budgets = np.minimum(self.budgets, solution.cost.errors + 1e-30) * 0.7
            else:
                self._correct(self._try(solution))
        self._try_uniform()

    def safer_than(self, rejected: Candidate) -> Candidate | None:
        """A verified plan with clearly less error, chosen without the held-out samples."""
        budgets = rejected.solution.cost.errors + 1e-30
        for _ in range(_HALVINGS):
            if self.trials_left <= 0:
                break
            budgets = budgets / 2
            solution = self.solver.solve(budgets, self.banned)
            if not self._improves(solution, self.solver.fp32):
                return None
            if not self._was_tried(solution) and (candidate := self._try(solution)).trial.passed:
                return candidate
        safer = (
            c
            for c in self.passed()
            if self._share(c.solution) < 0.8 * self._share(rejected.solution)
        )
        return next(safer, None)

    def predicted_loss(self, errors: Array, place: int) -> float:
        return float(
            self.tolerances[place] * (errors[place] / self.budgets[place]) ** self.powers[place]
        )

    def _share(self, solution: Solution) -> float:
        return float(np.max(solution.cost.errors / self.budgets))

    def _is_late(self) -> bool:
        return self._study.clock.should_hurry(0.7)

    def _improves(self, solution: Solution, best: Solution) -> bool:
        value, least = self.solver.value, _WORTH_A_TRIAL[self._study.spec.objective]
        pinned = any(not options[0].allowed for options in self.solver.problem.options.values())
        if pinned and best is self.solver.fp32:
            return True
        return bool(solution.choices) and value(solution.cost) < (1 - least) * value(best.cost)

    def _was_tried(self, solution: Solution) -> bool:
        return any(candidate.solution.picks == solution.picks for candidate in self.candidates)

    def _try_uniform(self) -> None:
        """One recipe for every op has no borders and keeps fusions, which prices can miss."""
        options, passed = self.solver.problem.options, self.passed()
        if self._study.spec.objective != "latency" or self._study.runtime.emulated or not passed:
            return
        best = passed[0].solution
        ((recipe, _),) = Counter(choice.recipe for choice in best.choices).most_common(1)
        picks = dict(best.picks)
        for op, own in options.items():
            for option in own:
                if option.choice and option.choice.recipe is recipe:
                    picks[op] = picks[op] if option.choice in self.banned else option
        plan = self.solver.evaluate(picks)
        promising = self._share(plan) <= 1 and plan.cost.seconds < CLOSE * best.cost.seconds
        if promising and self.trials_left > 0 and not self._was_tried(plan):
            self._try(plan, note="uniform plan")

    def _try(self, solution: Solution, note: str = "") -> Candidate:
        study, number, started = self._study, len(self.candidates) + 1, time.monotonic()

        def advance(done: float) -> None:
            study.clock.advance(1 - 0.6 ** (number - 1 + done), f"trial {number}")

        advance(0)
        files, size = self._build(solution.choices)
        assessment, batch = None, None
        try:
            scores = self._examiner.score(files.open(study.runtime.for_accuracy), advance)
            assessment = assess(study, scores, self._examiner.fp32, self._calibrated)
        except BrokenOutputError as error:
            note, batch = str(error), error.batch
        except RUNTIME_FAULTS as error:
            note, batch = (
                f"it does not load: {explain_fault(error)}",
                study.typical_batch(study.strata[0]),
            )
        if batch is not None:
            prober = GroupProber(study, self.context, [ProbeBatch(batch, 0, 1.0)])
            culprit = find_culprit(solution.choices, lambda part: float(prober.drifts(part).max()))
            self.banned[culprit] = f"in trial {number}, {note}"
        trial = self._record(number, solution, size, assessment, time.monotonic() - started, note)
        loss = math.inf if trial.loss is None else trial.loss
        outcome = "passed" if trial.passed else "failed"
        logger.info("trial %d %s: %s", number, outcome, note or f"loss {loss:.3g}")
        study.job.on_trial(trial)
        self.candidates.append(Candidate(solution, files, size, assessment, trial))
        return self.candidates[-1]

    def _build(self, choices: list[Choice]) -> tuple[Files, int]:
        study, context = self._study, self.context
        for _ in parallel_map(lambda c: c.recipe.prepare(c.op, context), choices):
            study.clock.check()
        real = write_drafts(lower_models(choices, context), study.network)
        if not study.runtime.emulated:
            return real, real.size
        return write_drafts(lower_models(choices, context, emulate=True), study.network), real.size

    def _investigate(self) -> None:
        """Rate again, by a direct measurement, the choice that made a failed trial overrun."""
        measured = [each for each in self.candidates if each.assessment is not None]
        failed = next((each for each in reversed(measured) if not each.trial.passed), None)
        if failed is None or failed.trial.number in self._investigated or self._is_late():
            return
        place = int(np.argmax(self._fails(failed) * failed.overrun))
        others = [each for each in measured if each is not failed]
        usual = min(others, key=lambda each: float(each.overrun[place]), default=None)
        # A first trial has nothing to be compared with, and probes are off by a factor in general.
        if failed.overrun[place] < _SURPRISE * (
            _SURPRISE if usual is None else usual.overrun[place]
        ):
            return
        self._investigated.add(failed.trial.number)
        innocent = set() if usual is None else set(usual.solution.choices)
        if not (
            suspects := [choice for choice in failed.solution.choices if choice not in innocent]
        ):
            return
        prober = GroupProber(self._study, self.context, self._samples)

        def excess(part: Sequence[Choice]) -> float:
            return float((prober.drifts(part) - self.solver.only(set(part)).cost.errors)[place])

        culprit = find_culprit(suspects, excess)
        self.solver.revise(culprit, prober.drifts([culprit]))
        logger.info("probed %s again with %s", culprit.op.name, culprit.recipe.name)
        for each in self.candidates:
            each.solution = self.solver.evaluate(each.solution.picks)

    def _record(
        self,
        number: int,
        solution: Solution,
        size: int,
        assessment: Assessment | None,
        seconds: float,
        note: str,
    ) -> Trial:
        first = slice(len(self._study.buckets))
        worst = 0 if assessment is None else int(assessment.risks[first].argmax())
        precisions = Counter(
            "fp32" if option.choice is None else option.choice.recipe.precision
            for op, option in solution.picks.items()
            if len(self.solver.problem.options[op]) > 1
        )
        return Trial(
            number=number,
            predicted_loss=finite(self.predicted_loss(solution.cost.errors, worst)),
            loss=None if assessment is None else finite(assessment.losses[worst]),
            loss_upper=None if assessment is None else finite(assessment.risks[worst]),
            passed=assessment is not None and bool(np.all(assessment.risks <= self.tolerances)),
            size_bytes=size,
            precisions=dict(precisions),
            seconds=seconds,
            note=note,
        )

    def _correct(self, candidate: Candidate) -> None:
        """Scale each budget by how far the trial's risk was from the tolerance."""
        if candidate.assessment is None:
            if len(self.banned) > 1:  # many small errors together may be what breaks it
                self.budgets = np.minimum(self.budgets, candidate.solution.cost.errors + 1e-30) / 2
            return
        self._investigate()
        errors, risks = candidate.solution.cost.errors, candidate.assessment.risks
        room = np.clip(self.tolerances / np.maximum(risks, 1e-300), 0.05, 8) ** (1 / self.powers)
        kept = np.where(room > 2, self.budgets, errors) * ~self._fails(candidate)
        self.budgets = np.maximum(errors * room * _AIM, kept)
        for each in self.candidates:
            ceiling = np.where(self._fails(each), _AIM * each.solution.cost.errors, np.inf)
            self.budgets = np.minimum(self.budgets, ceiling).clip(min=1e-30)

    def _fails(self, candidate: Candidate) -> Array:
        """For each requirement and bucket."""
        if candidate.assessment is None:
            return np.zeros(len(self.budgets), bool)
        return np.asarray(candidate.assessment.risks > self.tolerances)


def finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None
