"""Time one op on a GPU, or estimate its time where there is no GPU."""

import math
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from narrowcast.backends.base import Shape
from narrowcast.graph.walk import inputs_of, is_op, name_of
from narrowcast.measure.harness import Harness
from narrowcast.measure.isolate import isolate, signature
from narrowcast.measure.shapes import Trace
from narrowcast.recipes.base import Form
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op, stored_behind
from narrowcast.runtime.timing import interleave
from narrowcast.search.program import OWN
from narrowcast.targets.base import Target

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_BYTES: dict[Form, int] = {"fp32": 4, "fp16": 2, "bf16": 2, "int16": 2, "int8": 1, "fp8": 1}


class OpTimer(Protocol):
    def seconds(self, op: Op, choice: Choice | None, trace: Trace) -> dict[str, float]:
        """Return the time of one run by role, without conversions of inputs and outputs."""

    def conversion(self, shape: Shape, form: Form) -> float: ...


class OpTiming(NamedTuple):
    signature: str
    recipe: str | None
    threads: int
    keep_fp32_weights: bool

    @classmethod
    def of(
        cls, op: Op, choice: Choice | None, trace: Trace, threads: int, context: Context
    ) -> "OpTiming":
        recipe = None if choice is None else choice.recipe.runs_as or choice.recipe.name
        return cls(signature(op, trace), recipe, threads, context.keep_fp32_weights)


class Roofline:
    """Estimate time from bytes moved and arithmetic, at the target's rates."""

    _PER_NODE = 1e-10

    def __init__(self, target: Target) -> None:
        self._rates, self._has_floats = target.rates, not target.quantizers.everywhere

    def seconds(self, op: Op, choice: Choice | None, trace: Trace) -> dict[str, float]:
        if is_op(op.node, *VIEWS):
            return {OWN: 0.0}
        offer = None if choice is None else choice.offer
        forms = {} if offer is None else offer.forms
        width = min((_BYTES[form] for form in forms.values()), default=4)
        if choice is not None and not self._has_floats:  # one operand may have another width
            width = 1 if choice.recipe.computes_low else 2
        moved = 0.0
        for value in [*inputs_of(op.node), *op.node.outputs]:
            if (stored := stored_behind(value)) is None:
                moved += trace.elements(value) * _BYTES[forms.get(name_of(value), "fp32")]
            elif not is_op(op.node, "Gather"):
                encoding = None if offer is None else offer.weights.get(name_of(stored))
                moved += trace.elements(stored) * width if encoding is None else encoding.size
        arithmetic = trace.operations(op) / self._rates.fp32_per_second * width / 4
        if choice is not None and choice.recipe.precision in ("int4", "int8") and width > 1:
            arithmetic *= 1.5  # the weights are unpacked on the way
        roles = {} if offer is None else offer.prepares
        shared = self.conversion(trace.shape(op.node.inputs[0]) or (), "fp32")
        return {OWN: moved / self._rates.bytes_per_second + arithmetic} | dict.fromkeys(
            roles, shared
        )

    def conversion(self, shape: Shape, form: Form) -> float:
        moved = 4 + _BYTES[form] if self._has_floats else 2 + min(_BYTES[form], 1)
        return math.prod(shape) * moved / self._rates.bytes_per_second + self._PER_NODE


class WallClock(Roofline):
    """Time heavy ops on the device. Light ops are too quick for that, and keep their estimate."""

    _PER_NODE = 3e-6

    def __init__(self, harness: Harness, context: Context) -> None:
        super().__init__(context.target)
        self._backend, self._store, self._context = harness.backend, harness.store, context

    def seconds(self, op: Op, choice: Choice | None, trace: Trace) -> dict[str, float]:
        estimate = super().seconds(op, choice, trace)
        if class_of(op.node) != "low":
            return estimate
        task = OpTiming.of(op, choice, trace, self._backend.threads, self._context)
        found = self._store.result(task, partial(self._time, op, choice, trace))
        forms = {} if choice is None else choice.offer.forms
        borders = sum(self.conversion(trace.shapes.get(t, ()), form) for t, form in forms.items())
        return estimate | {OWN: max(found - borders, found / 4)}

    def _time(self, op: Op, choice: Choice | None, trace: Trace) -> float:
        alone = isolate(op, choice, trace, self._context)
        run = self._backend.open_timed(alone.path).bind(alone.feed)
        return float(np.median(interleave([[(1.0, run)]], seconds=0.02)))
