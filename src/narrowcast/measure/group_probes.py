"""Measure the drift of a group of choices by really applying them, on a few samples."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS
from narrowcast.data.batch import Outputs
from narrowcast.measure.harness import Harness
from narrowcast.measure.probe_samples import ProbeBatch
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.scoring import drifts_of
from narrowcast.metrics.base import Array
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, recipe_names
from narrowcast.runtime.threads import parallel_map

Arithmetic = Literal["simulated", "steering", "deployed"]
"""This names the harness's way to run the probes."""


class GroupProbe(NamedTuple):
    recipes: dict[str, str]
    batches: list[tuple[tuple[int, ...], list[float]]]
    arithmetic: Arithmetic


class GroupProber:
    def __init__(
        self,
        harness: Harness,
        context: Context,
        batches: Sequence[ProbeBatch],
        arithmetic: Arithmetic,
    ) -> None:
        self._harness, self._context, self._batches = harness, context, batches
        self._arithmetic = arithmetic

    def drifts(self, choices: Sequence[Choice]) -> Array:
        """Return each constraint's drift, which is infinite if the choices break the model."""
        self._harness.clock.check()
        batches = [(each.batch.samples, each.weights.tolist()) for each in self._batches]
        task = GroupProbe(recipe_names(choices), batches, self._arithmetic)
        store = self._harness.store_for(self._context)
        return np.array(store.result(task, partial(self._measure, choices)))

    @cached_property
    def _fp32(self) -> list[Outputs]:
        network = self._context.network
        runner = self._harness.drafted(network.models, network)
        return [runner.probe(each.batch) for each in self._batches]

    def _measure(self, choices: Sequence[Choice]) -> Array:
        harness, fp32 = self._harness, self._fp32
        models = harness.lower(choices, self._context)
        write = harness.reference_drafts if self._arithmetic == "simulated" else write_drafts
        runner = getattr(harness, self._arithmetic)(write(models, self._context.network))

        def measure(index: int) -> Array:
            batch = self._batches[index].batch
            drifts = drifts_of(harness.requirements, runner.probe(batch), fp32[index], batch)
            return self._batches[index].weigh(drifts)

        try:
            runner.load()
            return np.asarray(sum(parallel_map(measure, range(len(fp32)))))
        except RUNTIME_FAULTS:
            return np.full(len(harness.constraints), np.inf)
