"""Ask a backend what it runs, and what it leaves to the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors import DeviceError, ModelError, NarrowcastError
from narrowcast.graph.network import Network
from narrowcast.graph.walk import is_op
from narrowcast.measure.harness import Harness
from narrowcast.measure.isolate import isolate, signature
from narrowcast.measure.runner import ModelFiles, Runner, write_drafts
from narrowcast.measure.scoring import drifts_of
from narrowcast.measure.shapes import Trace
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op
from narrowcast.targets.base import CPU_PROVIDER


class PlacementTask(NamedTuple):
    """This task places one op. It gives the reason why the device does not take it, if any."""

    signature: str
    recipe: str | None
    keep_fp32_weights: bool


def rehearse_benchmark(harness: Harness, original: ModelFiles) -> None:
    """Run the user's own files as the benchmark will, so that no search ends without a baseline."""
    if not harness.backend.is_timed:
        return
    runner = Runner(original, harness.workload, harness.backend.open_timed)
    batches = map(harness.split.typical_batch, harness.split.subsets)
    # The reference goes first, so that an engine is built for these shapes too.
    reference = harness.reference(original)
    phases = [phase for batch in batches for phase in reference.phases(batch)]
    try:
        for each in (reference, runner):
            for graph, feed, _ in phases:
                each.run_graph(graph, feed)
    except RUNTIME_FAULTS as error:
        raise _failure(harness, explain_fault(error)) from None


def place_original(harness: Harness, network: Network) -> dict[str, str]:
    """Check that the original runs on the backend, so no recipe is blamed. Return placements."""
    drafts = write_drafts(network.models, network)
    runner, reference = harness.deployed(drafts), harness.reference(drafts)
    for batch in map(harness.split.typical_batch, harness.split.subsets):
        try:
            outputs = runner.probe(batch)
        except RUNTIME_FAULTS as error:
            raise _failure(harness, explain_fault(error)) from None
        drifts = drifts_of(harness.requirements, outputs, reference.probe(batch), batch)
        if not np.isfinite(drifts).all():
            raise _failure(harness, "an output has a NaN, an infinity or a wrong shape")
    if set((providers := runner.placements()).values()) == {CPU_PROVIDER}:
        raise _failure(harness, "every op fell to the CPU, so tune for the CPU instead")
    return providers


def _failure(harness: Harness, cause: str) -> NarrowcastError:
    """On a GPU the device may be at fault, and on the CPU only the model can be."""
    kind = ModelError if harness.backend.gpu is None else DeviceError
    return kind(f"{harness.backend.target.judge} cannot run the original model: {cause}")


@dataclass(frozen=True)
class KernelCheck:
    """Check for a kernel by loading each kind of op alone on the device, once per recipe."""

    harness: Harness
    context: Context
    traces: Sequence[Trace]

    def why_missing(self, choice: Choice) -> str | None:
        backend, op = self.harness.backend, choice.op
        if "int8" in choice.offer.forms.values() and is_op(
            op.node, *backend.target.quantizers.lacks
        ):
            return f"the provider has no integer {op.node.op_type}"
        if backend.gpu is None or (backend.target.compiles_graph and class_of(op.node) != "low"):
            return None
        try:
            refusal = self._refusal(op, choice)
            # Narrow storage costs nothing where the op falls to the CPU in fp32 as well.
            if refusal and not (choice.recipe.only_stores and self._refusal(op, None)):
                return refusal
        except RUNTIME_FAULTS as error:
            return f"it does not load alone: {explain_fault(error)}"
        return None

    def _refusal(self, op: Op, choice: Choice | None) -> str:
        recipe = None if choice is None else choice.recipe.name
        trace = max(self.traces, key=lambda each: each.runs(op))
        kind = signature(op, trace if self.context.target.fixed_shapes else None)
        task = PlacementTask(kind, recipe, self.context.keep_fp32_weights)
        return str(self.harness.store.result(task, partial(self._place, op, choice, trace)))

    def _place(self, op: Op, choice: Choice | None, trace: Trace) -> str:
        self.harness.clock.check()
        session = self.harness.backend.open_timed(isolate(op, choice, trace, self.context).path)
        reasons = [f" ({reason})" for reason in session.refusals().values()]
        if not reasons and CPU_PROVIDER not in session.placements().values():
            return ""
        recipe = "fp32" if choice is None else choice.recipe.name
        return f"the provider has no kernel for it with {recipe}{''.join(reasons[:1])}"
