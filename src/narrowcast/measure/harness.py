"""Bundle the conditions under which a job's models are measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from narrowcast.data.split import Split
from narrowcast.measure.clock import Clock
from narrowcast.measure.reference import Reference
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.measure.store import Store
from narrowcast.metrics.custom import CustomMetric
from narrowcast.metrics.requirements import Requirement
from narrowcast.recipes.context import Context
from narrowcast.runtime.sessions import Runtime
from narrowcast.workloads.base import Workload


@dataclass(frozen=True)
class Harness:
    """A harness holds the runtime, samples and requirements to measure any version of a model."""

    runtime: Runtime
    workload: Workload
    split: Split
    requirements: Sequence[Requirement]
    clock: Clock
    store: Store
    work_dir: Path

    @property
    def constraints(self) -> int:
        """Return the number of constraints: one for each requirement in each bucket."""
        return len(self.requirements) * len(self.split.buckets)

    def reference(self, files: ModelFiles) -> Runner:
        return Runner(files, self.workload, self.runtime.for_reference)

    def kept_reference(self, files: ModelFiles) -> Reference:
        return Reference(partial(self.reference, files), self.split.dataset, self.work_dir)

    def deployed(self, files: ModelFiles) -> Runner:
        return Runner(files, self.workload, self.runtime.for_accuracy)

    def store_for(self, context: Context) -> Store:
        """Return the store for results that depend on the metrics and on how recipes round."""
        # Neither a user's function nor a calibration that was cut short has a lasting name.
        is_custom = any(isinstance(each.metric, CustomMetric) for each in self.requirements)
        if is_custom or context.calibration.key is None:
            return replace(self.store, scope=None)
        metrics = [each.key for each in self.requirements]
        options = context.full_range_int8, context.keep_fp32_weights
        return self.store.within(metrics, context.calibration.key, options)
