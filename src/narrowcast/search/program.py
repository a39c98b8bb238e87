"""Turns choices, prices and errors into the items of one optimisation problem."""

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import inputs_of, name_of
from narrowcast.measure.latency import Prices
from narrowcast.measure.op_timers import OWN
from narrowcast.measure.sensitivity import Errors, roundings_of
from narrowcast.metrics.base import Array
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.base import Form, Offer
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op, stored_behind
from narrowcast.search.options import Menu, tied_menus
from narrowcast.search.solver import Cost, Option, Problem

_NODE_BYTES = 120
"""About what a node adds to the file."""
_BY_COUNT = 0.1
"""Of coverage's objective: a heavy op is worth lowering even if it is small."""


def build_problem(
    study: Study, context: Context, menus: Sequence[Menu], prices: Prices, errors: Errors
) -> Problem:
    builder = _Builder(study, context, menus, prices, errors)
    options = {menu.op: builder.options(menu) for menu in menus}
    outputs = [
        v for model in study.network.models.values() for g in model.graphs() for v in g.outputs
    ]
    required = [("form", name_of(value), "fp32") for value in outputs]
    return Problem(
        options=options,
        needs=builder.needs,
        required=[need for need in required if need in builder.needs],
        ties=[[menu.op for menu in group] for group in tied_menus(menus)],
        objective=study.spec.objective,
        model_bytes=study.original.size,
    )


class _Builder:
    def __init__(
        self, study: Study, context: Context, menus: Sequence[Menu], prices: Prices, errors: Errors
    ) -> None:
        self._context, self._prices, self._errors = context, prices, errors
        self._zero: Array = np.zeros(len(study.requirements) * len(study.buckets))
        self.needs: dict[Hashable, Cost] = {}
        heavy = [op for op in study.ops if class_of(op.node) == "low"]
        self._work = {
            op: sum(scene.weight(op) * scene.operations(op) for scene in prices.scenes)
            for op in heavy or [menu.op for menu in menus if menu.choices]
        }
        self._total_work = sum(self._work.values()) or 1.0
        choices = [choice for menu in menus for choice in menu.choices]
        self._encoded = {name for choice in choices for name in choice.offer.weights}
        for choice in choices:
            for tensor, form in choice.offer.writes.items():
                self._price_form(choice.op, tensor, "fp32", form)
                self._price_form(choice.op, tensor, form, form)
        for choice in choices:
            for tensor, form in choice.offer.reads.items():
                self._price_form(choice.op, tensor, form, form)

    def options(self, menu: Menu) -> list[Option]:
        """The first one leaves the op as it is."""
        stay = self._option(menu.op, None, bool(menu.choices), allowed=not menu.pinned)
        return [stay, *(self._option(menu.op, c, True, allowed=True) for c in menu.choices)]

    def _option(self, op: Op, choice: Choice | None, priced: bool, *, allowed: bool) -> Option:
        offer = Offer() if choice is None else choice.offer
        seconds = self._prices.seconds(op, choice) if priced else {OWN: 0.0}
        needs = [self._stored(op, name, tensor, offer) for name, tensor in op.constants.items()]
        for value in inputs_of(op.node):
            if stored_behind(value) is None:
                needs.append(("form", name_of(value), offer.reads.get(name_of(value), "fp32")))
        for role in seconds.keys() - {OWN}:
            key: Hashable = "prepared", name_of(op.node.inputs[0]), role
            needs.append(self._need(key, Cost(self._zero, seconds[role], 2 * _NODE_BYTES)))
        for rounding in [] if choice is None else roundings_of(choice, self._context):
            needs.append(self._need(("rounded", *rounding), Cost(self._errors.rounded[rounding])))
        made = [name_of(value) for value in (op.tail or op.node).outputs]
        provides: list[Hashable] = [("form", name, offer.writes.get(name, "fp32")) for name in made]
        provides += [("made narrow", name) for name in offer.writes]
        if offer.inherits_layout:
            key = "made narrow", name_of(op.node.inputs[0])
            needs.append(self._need(key, Cost(self._zero, seconds.pop(OWN))))
        is_wide = op in self._work and (choice is None or not choice.recipe.computes_low)
        work = self._work[op] / self._total_work if is_wide else 0.0
        cost = Cost(
            errors=self._zero if choice is None else self._errors.own[choice],
            seconds=seconds.get(OWN, 0.0),
            size=0 if choice is None or not offer.weights else 4 * _NODE_BYTES,
            work=work,
            neglect=work + is_wide * _BY_COUNT / max(len(self._work), 1),
        )
        known = [need for need in dict.fromkeys(needs) if need in self.needs]
        return Option(choice, cost, tuple(known), tuple(provides), allowed)

    def _stored(self, op: Op, name: str, tensor: ir.TensorProtocol, offer: Offer) -> Hashable:
        if name not in self._encoded:
            return None
        encoding = offer.weights.get(name)
        key, size = (name, tensor.nbytes) if encoding is None else (encoding.key, encoding.size)
        return self._need(("stored", op.member, key), Cost(self._zero, size=size))

    def _price_form(self, op: Op, tensor: str, wanted: Form, narrow: Form) -> None:
        if ("form", tensor, wanted) not in self.needs:
            seconds = self._prices.conversion(op, tensor, narrow)
            self.needs["form", tensor, wanted] = Cost(self._zero, seconds, _NODE_BYTES)

    def _need(self, key: Hashable, cost: Cost) -> Hashable:
        self.needs.setdefault(key, cost)
        return key
