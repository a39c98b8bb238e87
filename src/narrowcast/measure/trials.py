"""Build a plan's model and measure it whole, on the provider that will run it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from narrowcast.measure.benchmark import benchmark
from narrowcast.measure.group_probes import GroupProber
from narrowcast.measure.harness import Harness
from narrowcast.measure.probe_samples import ProbeBatch
from narrowcast.measure.risk import assess
from narrowcast.measure.runner import ModelFiles, write_drafts
from narrowcast.measure.scoring import BrokenOutputError, Scorer
from narrowcast.metrics.base import Array
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models, recipe_names
from narrowcast.runtime.sessions import RUNTIME_FAULTS, explain_fault
from narrowcast.runtime.threads import parallel_map
from narrowcast.search.evaluator import Assessment, Breakage, Measurement, Timing
from narrowcast.spec import Spec


class TrialTask(NamedTuple):
    recipes: dict[str, str]
    confidence: float | None


@dataclass(frozen=True)
class TrialRunner:
    """Implement the search's `Evaluator` by building and scoring each plan's model."""

    harness: Harness
    context: Context
    spec: Spec
    original: ModelFiles
    scorer: Scorer
    calibrated: Collection[int]
    _built: dict[frozenset[Choice], ModelFiles] = field(default_factory=dict)
    _timings: dict[frozenset[Choice], Timing] = field(default_factory=dict)
    _probers: dict[tuple[int, ...], GroupProber] = field(default_factory=dict)

    def build(self, choices: Sequence[Choice]) -> ModelFiles:
        """Write a plan's drafts, emulated if need be, and report the real model's size."""
        context = self.context
        if (plan := frozenset(choices)) not in self._built:
            for _ in parallel_map(lambda c: c.recipe.prepare(c.op, context), choices):
                self.harness.clock.check()
            models = lower_models(choices, context)
            files = real = write_drafts(models, context.network, as_delivered=True)
            if context.emulated:
                files = write_drafts(lower_models(choices, context, emulate=True), context.network)
            self._built[plan] = ModelFiles(files.paths, real.size, files.prefixed)
        return self._built[plan]

    def trial(self, number: int, choices: Sequence[Choice]) -> Measurement:
        task = TrialTask(recipe_names(choices), self.spec.confidence)
        store, measure = (
            self.harness.store_for(self.context),
            partial(self._measure, number, choices),
        )
        try:
            size, (*arrays, worst_samples) = store.result(task, measure)
        except BrokenOutputError as error:
            breakage = Breakage(str(error), error.batch.samples)
        except RUNTIME_FAULTS as error:
            samples = [each for group in self.harness.split.groups for each in group.steering[:1]]
            breakage = Breakage(f"it does not load: {explain_fault(error)}", samples)
        else:
            losses, risks, drifts = np.array(arrays)
            return Measurement(size, Assessment(losses, risks, drifts, worst_samples))
        return Measurement(self.build(choices).size, breakage=breakage)

    def size(self, choices: Sequence[Choice]) -> int:
        return self.build(choices).size

    def timing(self, choices: Sequence[Choice]) -> Timing | None:
        if self.harness.runtime.is_timed and (plan := frozenset(choices)) not in self._timings:
            with suppress(*RUNTIME_FAULTS):  # its trial will find the cause
                files, gate = self.build(choices), self.spec.min_speedup
                self._timings[plan] = benchmark(self.harness, self.original, files, gate)
        return self._timings.get(frozenset(choices))

    def drifts(self, choices: Sequence[Choice], samples: Sequence[int]) -> Array:
        split, context = self.harness.split, self.context
        batches = [
            ProbeBatch(batch, np.full(len(split.buckets), len(batch.samples) / len(samples)))
            for batch in split.batches(samples)
        ]
        prober = GroupProber(self.harness, context, batches, emulate=context.emulated)
        return self._probers.setdefault(tuple(samples), prober).drifts(choices)

    def is_late(self) -> bool:
        return self.harness.clock.is_past(0.7)

    def _measure(self, number: int, choices: Sequence[Choice]) -> tuple[int, Assessment]:
        harness = self.harness

        def advance(done: float) -> None:
            harness.clock.advance(1 - 0.6 ** (number - 1 + done), f"trial {number}")

        advance(0)
        files = self.build(choices)
        scores = self.scorer.score(harness.deployed(files).load(), advance)
        return files.size, assess(harness, self.spec, scores, self.scorer.fp32, self.calibrated)
