"""Turn choices, their times and their errors into the terms of one optimisation problem."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from narrowcast.graph.formulas import stored_bytes
from narrowcast.graph.quantized import quantized_as
from narrowcast.graph.walk import inputs_of, name_of
from narrowcast.metrics.base import Array
from narrowcast.recipes.base import Form, Offer, Rounding
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op, stored_behind
from narrowcast.search.options import OpChoices, tied_ops
from narrowcast.search.solver import Cost, Option, Problem

OWN = ""
"""This role marks an op's own work, as against work on its input that other ops can share."""
_NODE_BYTES = 120
"""A node adds about this much to the file, so narrowing a tiny weight does not pay."""


class UnfitError(Exception):
    """The target does not run a choice."""


class Latencies(Protocol):
    """Give figures per deployed batch. A choice that cannot run raises `UnfitError`."""

    def seconds(self, op: Op, choice: Choice | None) -> dict[str, float]:
        """Return the op's time in seconds, split by role."""

    def conversion(self, op: Op, tensor: str, form: Form) -> float:
        """Return the time to convert a tensor that `op` reads or makes to or from fp32."""

    def operations(self, op: Op) -> float: ...


@dataclass(frozen=True)
class Sensitivities:
    """Hold the drift of each choice and rounding, per constraint. Drifts add up over a plan."""

    own: dict[Choice, Array]
    rounded: dict[Rounding, Array]


def build_problem(
    context: Context,
    ops: Sequence[OpChoices],
    latencies: Latencies,
    errors: Sensitivities,
    model_bytes: int,
) -> Problem:
    builder = _Builder(context, ops, latencies, errors)
    options = {each.op: builder.options(each) for each in ops}
    graphs = [graph for model in context.network.models.values() for graph in model.graphs()]
    required = [("form", name_of(value), "fp32") for graph in graphs for value in graph.outputs]
    return Problem(
        options=options,
        needs=builder.needs,
        required=[need for need in required if need in builder.needs],
        ties=[[each.op for each in group] for group in tied_ops(ops)],
        model_bytes=model_bytes,
        covered=builder.covered,
    )


class _Builder:
    def __init__(
        self,
        context: Context,
        ops: Sequence[OpChoices],
        latencies: Latencies,
        errors: Sensitivities,
    ) -> None:
        self._latencies, self._errors = latencies, errors
        self._zero: Array = np.zeros_like(next(iter(errors.own.values()), np.zeros(1)))
        self.needs: dict[Hashable, Cost] = {}
        heavy = [op for op in context.ops if class_of(op.node) == "low"]
        self._work = {
            op: latencies.operations(op)
            for op in heavy or [each.op for each in ops if each.choices]
        }
        self._total_work = sum(self._work.values()) or 1.0
        came_low = [self._work.pop(op) for op in list(self._work) if quantized_as(op.node)]
        self.covered = sum(came_low) / self._total_work
        choices = [choice for each in ops for choice in each.choices]
        self._encoded = {name for choice in choices for name in choice.offer.weights}
        for choice in choices:
            for tensor, form in choice.offer.writes.items():
                self._add_conversion(choice.op, tensor, "fp32", form)
                self._add_conversion(choice.op, tensor, form, form)
        for choice in choices:
            for tensor, form in choice.offer.reads.items():
                self._add_conversion(choice.op, tensor, form, form)

    def options(self, each: OpChoices) -> list[Option]:
        """Return the op's options for the solver. The first one leaves the op as it is."""
        stay = self._option(each.op, None, bool(each.choices), allowed=not each.pinned)
        return [stay, *(self._option(each.op, c, True, allowed=True) for c in each.choices)]

    def _option(self, op: Op, choice: Choice | None, timed: bool, *, allowed: bool) -> Option:
        offer = Offer() if choice is None else choice.offer
        seconds = self._latencies.seconds(op, choice) if timed else {OWN: 0.0}
        needs = [self._stored(op, name, tensor, offer) for name, tensor in op.constants.items()]
        for value in inputs_of(op.node):
            if stored_behind(value) is None:
                needs.append(("form", name_of(value), offer.reads.get(name_of(value), "fp32")))
        for role in seconds.keys() - {OWN}:
            key: Hashable = "prepared", name_of(op.node.inputs[0]), role
            needs.append(self._need(key, Cost(self._zero, seconds[role], 2 * _NODE_BYTES)))
        for rounding in offer.roundings:
            needs.append(self._need(("rounded", *rounding), Cost(self._errors.rounded[rounding])))
        made = [name_of(value) for value in (op.tail or op.node).outputs]
        provides: list[Hashable] = [("form", name, offer.writes.get(name, "fp32")) for name in made]
        provides += [("made narrow", name) for name in offer.writes]
        if offer.inherits_layout:
            key = "made narrow", name_of(op.node.inputs[0])
            needs.append(self._need(key, Cost(self._zero, seconds.pop(OWN))))
        is_wide = op in self._work and (choice is None or not choice.recipe.computes_low)
        cost = Cost(
            errors=self._zero if choice is None else self._errors.own[choice],
            seconds=seconds.get(OWN, 0.0),
            size=0 if choice is None or not offer.weights else 4 * _NODE_BYTES,
            uncovered=self._work[op] / self._total_work if is_wide else 0.0,
        )
        known = [need for need in dict.fromkeys(needs) if need in self.needs]
        return Option(choice, cost, tuple(known), tuple(provides), allowed)

    def _stored(self, op: Op, name: str, tensor: ir.TensorProtocol, offer: Offer) -> Hashable:
        if name not in self._encoded:
            return None
        encoding = offer.weights.get(name)
        key, size = (
            (name, stored_bytes(tensor)) if encoding is None else (encoding.key, encoding.size)
        )
        return self._need(("stored", op.member, key), Cost(self._zero, size=size))

    def _add_conversion(self, op: Op, tensor: str, wanted: Form, narrow: Form) -> None:
        if ("form", tensor, wanted) not in self.needs:
            seconds = self._latencies.conversion(op, tensor, narrow)
            self.needs["form", tensor, wanted] = Cost(self._zero, seconds, _NODE_BYTES)

    def _need(self, key: Hashable, cost: Cost) -> Hashable:
        self.needs.setdefault(key, cost)
        return key
