"""Bundle the conditions under which a job's models are measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from narrowcast.backends.base import Backend
from narrowcast.backends.onnx_runtime import reference_for
from narrowcast.data.split import Split
from narrowcast.graph.network import Models, Network
from narrowcast.measure.clock import Clock
from narrowcast.measure.reference import Reference
from narrowcast.measure.runner import ModelFiles, Runner, write_drafts
from narrowcast.measure.store import Store
from narrowcast.metrics.custom import CustomMetric
from narrowcast.metrics.requirements import Requirement
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.runtime.threads import parallel_map
from narrowcast.search.budget import Constraints
from narrowcast.workloads.base import Workload


@dataclass(frozen=True)
class Harness:
    """A harness holds the backend, samples and requirements to measure any version of a model."""

    backend: Backend
    workload: Workload
    split: Split
    requirements: Sequence[Requirement]
    clock: Clock
    store: Store
    work_dir: Path

    @property
    def constraints(self) -> Constraints:
        return Constraints.of(self.requirements, len(self.split.buckets))

    def lower(
        self,
        choices: Sequence[Choice],
        context: Context,
        on_progress: Callable[[float], None] = lambda done: None,
    ) -> Models:
        """Round the choices' weights on all cores, and apply them to copies of the models."""
        prepared = parallel_map(lambda c: c.recipe.prepare(c.op, context), choices)
        for number, _ in enumerate(prepared, 1):
            self.clock.check()
            on_progress(number / len(choices))
        return lower_models(choices, context)

    def reference(self, files: ModelFiles) -> Runner:
        return Runner(files, self.workload, reference_for(self.backend).open_exact)

    def drafted(self, models: Models, network: Network) -> Runner:
        """Run edited copies of the job's models on the reference."""
        return self.reference(self.reference_drafts(models, network))

    def reference_drafts(self, models: Models, network: Network) -> ModelFiles:
        is_on_cpu = not reference_for(self.backend).target.reference_providers
        return write_drafts(models, network, for_reference=is_on_cpu)

    def simulated(self, files: ModelFiles) -> Runner:
        """Run a quantized model on the reference, which is the same on every machine."""
        opener = partial(reference_for(self.backend).open_exact, halves=True)
        return Runner(files, self.workload, opener)

    def kept_reference(self, files: ModelFiles) -> Reference:
        """A small model's outputs are quicker to compute again than to cache."""
        is_cached = self.workload.is_large and not self.workload.follows_original
        store = self.store.anywhere if is_cached else self.store.uncached
        store = store.within([each.key for each in self.requirements])  # they choose the outputs
        return Reference(partial(self.reference, files), self.split.dataset, store)

    def deployed(self, files: ModelFiles) -> Runner:
        return Runner(files, self.workload, self.backend.open, variants=self.backend.variants)

    def steering(self, files: ModelFiles) -> Runner:
        return replace(self, backend=self.backend.steering).deployed(files)

    def store_for(self, context: Context) -> Store:
        """Return the store for results that depend on the metrics and on how recipes round."""
        # Neither a user's function nor a calibration that was cut short has a lasting name.
        is_custom = any(isinstance(each.metric, CustomMetric) for each in self.requirements)
        if is_custom or context.calibration.key is None:
            return self.store.uncached
        metrics = [each.key for each in self.requirements]
        options = context.full_range_int8, context.keep_fp32_weights
        return self.store.within(metrics, context.calibration.key, options)
