"""Add up the seconds that each choice takes per deployed batch."""

from collections.abc import Sequence

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.measure.harness import Harness
from narrowcast.measure.op_profiler import Profiler
from narrowcast.measure.op_timers import OpTimer, Roofline, WallClock
from narrowcast.measure.shapes import Trace
from narrowcast.recipes.base import Form
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import Op
from narrowcast.search.program import OWN, UnfitError


class LatencyTable:
    """Implement the search's `Latencies`, timing each distinct shape when it is first needed."""

    def __init__(
        self,
        harness: Harness,
        context: Context,
        traces: Sequence[Trace],
        *,
        estimated: bool = False,
    ) -> None:
        self._traces, self._clock = traces, harness.clock
        timer = Profiler if context.target.timing == "profiler" else WallClock
        is_timed = harness.backend.is_timed and context.target.timing != "estimates"
        self._timer: OpTimer = (
            timer(harness, context) if is_timed and not estimated else Roofline(context.target)
        )

    def seconds(self, op: Op, choice: Choice | None) -> dict[str, float]:
        choice = None if choice is None or choice.recipe.only_stores else choice
        total: dict[str, float] = {}
        for trace in self._traces:
            if runs := trace.runs(op):
                for role, seconds in self._time(op, choice, trace).items():
                    total[role] = total.get(role, 0) + runs * seconds
        paid = {} if choice is None else choice.offer.prepares
        return {role: total.get(role, 0) for role in (OWN, *paid) if paid.get(role, True)}

    def conversion(self, op: Op, tensor: str, form: Form) -> float:
        return sum(
            trace.runs(op) * self._timer.conversion(tuple(trace.shapes.get(tensor, ())), form)
            for trace in self._traces
        )

    def runs(self, op: Op) -> float:
        return sum(trace.runs(op) for trace in self._traces)

    def operations(self, op: Op) -> float:
        return sum(trace.runs(op) * trace.operations(op) for trace in self._traces)

    def _time(self, op: Op, choice: Choice | None, trace: Trace) -> dict[str, float]:
        self._clock.check()
        try:
            return self._timer.seconds(op, choice, trace)
        except RUNTIME_FAULTS as error:
            if choice is None:  # its made-up inputs may be invalid
                return {}
            raise UnfitError(f"it does not run alone: {explain_fault(error)}") from None
