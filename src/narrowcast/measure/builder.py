"""Build a plan's model, once, and measure its size and speed."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from narrowcast.backends.faults import RUNTIME_FAULTS
from narrowcast.measure.benchmark import benchmark
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, write_drafts
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models, weight_keys
from narrowcast.search.evaluator import Timing
from narrowcast.spec import Spec


@dataclass(frozen=True)
class Builder:
    harness: Harness
    context: Context
    spec: Spec
    original: ModelFiles
    _built: dict[frozenset[Choice], ModelFiles] = field(default_factory=dict, init=False)
    _best: set[Choice] = field(default_factory=set, init=False)
    _timings: dict[frozenset[Choice], Timing] = field(default_factory=dict, init=False)

    def build(
        self, choices: Sequence[Choice], on_progress: Callable[[float], None] = lambda done: None
    ) -> ModelFiles:
        context = self.context
        if (plan := frozenset(choices)) not in self._built:
            self.keep_only(choices, self._best)
            models = self.harness.lower(choices, context, on_progress)
            self._built[plan] = write_drafts(models, context.network, as_delivered=True)
        return self._built[plan]

    def favour(self, choices: Sequence[Choice]) -> None:
        self._best.clear()
        self._best.update(choices)

    def keep_only(self, *plans: Collection[Choice]) -> None:
        """Drop a large model's other plans, so that scratch space does not grow with the trials."""
        if self.context.network.weights.borrows:
            self.context.keep_only(weight_keys(chain(*plans)))
            for plan in self._built.keys() - map(frozenset, plans):
                del self._built[plan]

    def size(self, choices: Sequence[Choice]) -> int:
        if choices:
            return self.build(choices).size
        models, network = lower_models((), self.context), self.context.network
        # These drafts never run, so a large model's weights need no copy.
        return write_drafts(models, network, as_delivered=True, for_reference=True).size

    def timing(self, choices: Sequence[Choice]) -> Timing | None:
        if self.harness.backend.is_timed and (plan := frozenset(choices)) not in self._timings:
            with suppress(*RUNTIME_FAULTS):  # its trial will find the cause
                files, gate = self.build(choices), self.spec.min_speedup
                self._timings[plan] = benchmark(self.harness, self.original, files, gate)
        return self._timings.get(frozenset(choices))
