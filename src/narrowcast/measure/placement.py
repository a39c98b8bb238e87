"""Ask a GPU's provider what it runs, and what it leaves to the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from narrowcast.errors import DeviceError
from narrowcast.graph.network import Network
from narrowcast.measure.harness import Harness
from narrowcast.measure.isolate import isolate, signature
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.scoring import drifts_of
from narrowcast.measure.shapes import Trace
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op
from narrowcast.runtime.sessions import RUNTIME_FAULTS, explain_fault
from narrowcast.targets.base import CPU_PROVIDER


class PlacementTask(NamedTuple):
    """This task places one op. It gives the number of nodes on the CPU, or why it cannot load."""

    signature: str
    recipe: str | None
    keep_fp32_weights: bool


def place_original(harness: Harness, network: Network) -> dict[str, str]:
    """Check that the original runs on the GPU, so no recipe is blamed, and return placements."""
    drafts = write_drafts(network.models, network)
    runner, fault = harness.deployed(drafts), None
    for batch in map(harness.split.typical_batch, harness.split.groups):
        fp32 = harness.reference(drafts).run(batch)
        try:
            if not np.isfinite(
                drifts_of(harness.requirements, runner.run(batch), fp32, batch)
            ).all():
                fault = "an output has a NaN, an infinity or a shape that it should not have"
        except RUNTIME_FAULTS as error:
            fault = explain_fault(error)
        if fault is not None:
            title = harness.runtime.target.title
            raise DeviceError(f"the {title} provider cannot run the original model: {fault}")
    return runner.placements()


@dataclass(frozen=True)
class KernelCheck:
    """Check for a kernel by loading each kind of op alone on the device, once per recipe."""

    harness: Harness
    context: Context
    traces: Sequence[Trace]

    def why_missing(self, choice: Choice) -> str | None:
        runtime, op = self.harness.runtime, choice.op
        if runtime.gpu is None or (runtime.target.compiles_graph and class_of(op.node) != "low"):
            return None
        if isinstance(fallen := self._nodes_on_cpu(op, choice), str):
            return fallen
        # Narrow storage costs nothing where the op falls to the CPU in fp32 as well.
        if fallen and not (choice.recipe.only_stores and self._nodes_on_cpu(op, None)):
            return f"the provider has no kernel for it with {choice.recipe.name}"
        return None

    def _nodes_on_cpu(self, op: Op, choice: Choice | None) -> int | str:
        recipe = None if choice is None else choice.recipe.name
        task = PlacementTask(signature(op, None), recipe, self.context.keep_fp32_weights)
        found: int | str = self.harness.store.result(task, partial(self._place, op, choice))
        return found

    def _place(self, op: Op, choice: Choice | None) -> int | str:
        alone = isolate(op, choice, max(self.traces, key=lambda t: t.runs(op)), self.context)
        try:
            session = self.harness.runtime.for_timing(alone.path)
        except RUNTIME_FAULTS as error:
            return f"it does not load alone: {explain_fault(error)}"
        return list(session.placements().values()).count(CPU_PROVIDER)
