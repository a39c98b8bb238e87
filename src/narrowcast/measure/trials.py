"""Measure a plan's model whole on the steering samples, on the provider that will run it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.measure.builder import Builder
from narrowcast.measure.gap import measure_gap
from narrowcast.measure.group_probes import GroupProber
from narrowcast.measure.probe_samples import ProbeBatch
from narrowcast.measure.risk import assess
from narrowcast.measure.scoring import BrokenOutputError, Scorer
from narrowcast.metrics.base import Array
from narrowcast.recipes.lowering import Choice, recipe_names
from narrowcast.search.attribution import MOST_PROBES
from narrowcast.search.evaluator import Assessment, Breakage, Measurement

_CULPABLE = 0.25
"""The part of a plan that causes this share of the judge's further drift is to blame."""
_PROBES_OF_LARGE = 4
"""These take a large model as long as a trial, and tell which recipes were misjudged."""


class TrialTask(NamedTuple):
    recipes: dict[str, str]
    aim: dict[str, object]
    """A risk depends on the evidence that the job wants."""


@dataclass(frozen=True)
class TrialRunner(Builder):
    """Implement the search's `Evaluator` by building and scoring each plan's model."""

    scorer: Scorer
    calibrated: Collection[int]
    operations: float
    """A sample takes so many."""
    _probers: dict[tuple[int, ...], GroupProber] = field(default_factory=dict)
    _faults: dict[tuple[int, ...], Array] = field(default_factory=dict)
    """On these samples the backend that judges has added so much drift to some plan."""

    def trial(self, number: int, choices: Sequence[Choice]) -> Measurement:
        tolerances = [each.tolerance for each in self.harness.requirements]
        aim = self.spec.model_dump(include={"confidence", "accept"}) | {"tolerances": tolerances}
        task = TrialTask(recipe_names(choices), aim)
        store, measure = (
            self.harness.store_for(self.context),
            partial(self._measure, number, choices),
        )
        try:
            size, (*arrays, worst_samples) = store.result(task, measure)
        except BrokenOutputError as error:
            breakage = Breakage(str(error), error.batch.samples)
        except RUNTIME_FAULTS as error:
            samples = [
                each for subset in self.harness.split.subsets for each in subset.steering[:1]
            ]
            breakage = Breakage(f"it does not load: {explain_fault(error)}", samples)
        else:
            losses, risks, drifts = np.array(arrays)
            return Measurement(size, Assessment(losses, risks, drifts, worst_samples))
        return Measurement(self.build(choices).size, breakage=breakage)

    def drifts(self, choices: Sequence[Choice], samples: Sequence[int]) -> Array:
        split, context = self.harness.split, self.context
        batches = [
            ProbeBatch(batch, np.full(len(split.buckets), len(batch.samples) / len(samples)))
            for batch in split.batches(samples)
        ]
        # A part of a plan leaves most weights in fp32, so a large model then runs block by block.
        in_blocks = context.network.weights.borrows and self.harness.backend.steering.is_reference
        prober = GroupProber(
            self.harness, context, batches, "simulated" if in_blocks else "steering"
        )
        drifts = self._probers.setdefault(tuple(samples), prober).drifts(choices)
        if (excess := self._faults.get(tuple(samples))) is None:
            return drifts
        judged = GroupProber(self.harness, context, batches, "deployed").drifts(choices)
        return drifts + np.inf if (judged - drifts > _CULPABLE * excess).any() else drifts

    @property
    def spare_probes(self) -> int:
        return _PROBES_OF_LARGE if self.context.network.weights.borrows else MOST_PROBES

    def is_late(self) -> bool:
        return self.harness.clock.is_past(0.7)

    def _measure(self, number: int, choices: Sequence[Choice]) -> tuple[int, Assessment]:
        harness = self.harness

        def advance(done: float) -> None:
            harness.clock.advance(1 - 0.6 ** (number - 1 + done), f"trial {number}")

        advance(0)
        files = self.build(choices, lambda done: advance(done / 2))
        runner = harness.steering(files).load()
        scores = self.scorer.score(runner, lambda done: advance((1 + done) / 2))
        del runner
        found = assess(harness, self.spec, scores, self.scorer.fp32, self.calibrated)
        gap = measure_gap(harness, self.scorer, files, scores, self.operations)
        risks = found.risks * gap.factors**harness.constraints.powers
        if (faulty := gap.is_a_fault & harness.constraints.exceeded(risks)).any():
            (batch, *_) = harness.split.batches(gap.worst_samples)
            self._faults[batch.samples] = np.where(faulty, gap.excess, np.inf)
            judge = harness.backend.target.judge
            raise BrokenOutputError(f"{judge} computes it otherwise than its ops say", batch)
        return files.size, found._replace(risks=risks)
