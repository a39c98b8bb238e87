"""Adds up the seconds that each choice takes per deployed batch."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from narrowcast.measure.harness import Harness
from narrowcast.measure.isolate import isolate, signature
from narrowcast.measure.op_profiler import Profiler
from narrowcast.measure.op_timers import OpTimer, Roofline, WallClock
from narrowcast.measure.shapes import Trace
from narrowcast.recipes.base import Form
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op
from narrowcast.runtime.sessions import RUNTIME_FAULTS, explain_fault
from narrowcast.search.program import OWN, UnfitError
from narrowcast.targets.base import CPU_PROVIDER


class PlacementTask(NamedTuple):
    """The result is the number of nodes that fall to the CPU, or a reason why none loads."""

    signature: str
    recipe: str | None
    keep_fp32_weights: bool


class LatencyTable:
    """This is the search's `Latencies`. Each distinct shape is timed when it is first asked for."""

    def __init__(self, harness: Harness, context: Context, traces: Sequence[Trace]) -> None:
        self._harness, self._context, self._traces = harness, context, traces
        timer = Profiler if context.target.timing == "profiler" else WallClock
        self._timer: OpTimer = Roofline() if harness.runtime.emulated else timer(harness, context)

    def seconds(self, op: Op, choice: Choice | None) -> dict[str, float]:
        choice = None if choice is None or choice.recipe.only_stores else choice
        total: dict[str, float] = {}
        for trace in self._traces:
            if runs := trace.runs(op):
                for role, seconds in self._timer.seconds(op, choice, trace).items():
                    total[role] = total.get(role, 0) + runs * seconds
        paid = {} if choice is None else choice.offer.prepares
        return {role: total.get(role, 0) for role in (OWN, *paid) if paid.get(role, True)}

    def conversion(self, op: Op, tensor: str, form: Form) -> float:
        return sum(
            trace.runs(op) * self._timer.conversion(tuple(trace.shapes.get(tensor, ())), form)
            for trace in self._traces
        )

    def operations(self, op: Op) -> float:
        return sum(trace.runs(op) * trace.operations(op) for trace in self._traces)

    def check_kernel(self, choice: Choice) -> None:
        """Ask the GPU's provider where it would place the op with this recipe."""
        runtime, op = self._harness.runtime, choice.op
        if runtime.gpu is None or (runtime.target.compiles_graph and class_of(op.node) != "low"):
            return
        if isinstance(fallen := self._nodes_on_cpu(op, choice), str):
            raise UnfitError(fallen)
        # Narrow storage costs nothing where the op falls to the CPU in fp32 as well.
        if fallen and not (choice.recipe.only_stores and self._nodes_on_cpu(op, None)):
            raise UnfitError(f"the provider has no kernel for it in {choice.recipe.precision}")

    def _nodes_on_cpu(self, op: Op, choice: Choice | None) -> int | str:
        recipe = None if choice is None else choice.recipe.name
        task = PlacementTask(signature(op, None), recipe, self._context.keep_fp32_weights)
        found: int | str = self._harness.store.result(task, partial(self._place, op, choice))
        return found

    def _place(self, op: Op, choice: Choice | None) -> int | str:
        trace = max(self._traces, key=lambda trace: trace.runs(op))
        try:
            session = self._harness.runtime.for_timing(
                isolate(op, choice, trace, self._context).path
            )
        except RUNTIME_FAULTS as error:
            return f"it does not load alone: {explain_fault(error)}"
        return list(session.placements().values()).count(CPU_PROVIDER)
