"""Give tensors their quantizers, by a target's rules. The ops that read a tensor share its own."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import (
    all_values,
    input_at,
    inputs_of,
    int_attribute,
    is_op,
    name_of,
    readers,
)
from narrowcast.graph.weights import constant_of
from narrowcast.recipes.base import NEEDS_CALIBRATION, Form, Rounding
from narrowcast.recipes.context import Context
from narrowcast.recipes.maths.ranges import Levels, fp8_levels, int8_levels, int16_levels
from narrowcast.recipes.ops import FLOAT, Op, Weight, weight_at

WIDEST_RANGE = 1e20
_FLAT_BEYOND = {
    "Relu": (0, math.inf),
    "Gelu": (-4, math.inf),
    "HardSwish": (-3, math.inf),
    "Tanh": (-5, 5),
}
"""Past these bounds an op's result no longer changes, so its input needs no levels there."""


def borders(op: Op, context: Context) -> tuple[list[ir.Value], list[ir.Value]]:
    """Return the inputs and the results that an op has in 8 bits, if it can be quantized."""
    if op.name in region_of(context):
        is_light = quantizable_weight(op) is None
        return _data_inputs(op, context) if is_light else inputs_of(op.node)[:1], [op.result]
    return [] if op.in_loop or quantizable_weight(op) is None else inputs_of(op.node)[:1], []


def quantizable_weight(op: Op) -> Weight | None:
    if op.product is not None:
        return op.product.weight
    plain = is_op(op.node, "ConvTranspose") and int_attribute(op.node, "group", 1) == 1
    bias = input_at(op.node, 2)
    return weight_at(op.node, 1) if plain and (bias is None or constant_of(bias)) else None


def region_of(context: Context) -> frozenset[str]:
    """Name the ops with quantized results: heavy ones, and light ones that only those feed."""

    def grow() -> frozenset[str]:
        names, reached, rules = set[str](), set[ir.Value](), context.target.quantizers
        if rules.everywhere:
            return frozenset(op.name for op in context.ops)
        for op in context.ops:
            node, inputs = op.node, _data_inputs(op, context)
            heavy = is_op(node, *rules.quantized_results) and quantizable_weight(op) is not None
            light = node.op_type in (*rules.integer_ops, *rules.pass_ranges) and not node.domain
            light &= node.attributes.get_string("mode", "nearest") == "nearest"
            light &= all(constant_of(v) is None and tensor_type(v) == FLOAT for v in inputs)
            light &= len(node.outputs) == 1 and reached.issuperset(inputs)
            if not op.in_loop and (heavy or light):
                names.add(op.name)
                reached.add(op.result)
        return frozenset(names)

    return context.memo.get("region", grow)


def levels_of(tensor: str, form: Form, context: Context) -> Levels:
    def choose() -> Levels:
        source, rules = _rounded_at(tensor, context), context.target.quantizers
        observed, value = context.calibration.distributions[source], _values(context)[source]
        if form == "fp8":
            return fp8_levels(observed)
        dtype = np.dtype(np.uint16 if form == "int16" else np.uint8)
        maker = value.producer()
        if maker is not None and (fixed := rules.fixed_ranges.get(maker.op_type)):
            step = (fixed[1] - fixed[0]) / 2 ** (8 * dtype.itemsize)
            return Levels(step, round(-fixed[0] / step), dtype)
        observed = observed.within(*_telling_range(value))
        if rules.everywhere and not observed.peak:  # its kernel would divide by a scale of nothing
            observed = replace(observed, high=1.0)
        if form == "int16":  # the levels of an absorbed clamp end where it does
            return int16_levels(observed, is_clamped=is_op(maker, "Clip"))
        if all(is_op(node, "Softmax") for node in readers(value)) and readers(value):
            observed = observed.without_masks()
        return int8_levels(observed, symmetric=rules.signed)

    return context.memo.get(("levels", tensor, form), choose)


def why_unranged(tensors: Iterable[str], context: Context) -> str | None:
    """Return why these tensors cannot all have fixed ranges, or None if they can."""
    distributions = [context.calibration.distributions.get(name) for name in tensors]
    if any(observed is None for observed in distributions):
        return NEEDS_CALIBRATION
    is_narrow = all(observed and observed.peak < WIDEST_RANGE for observed in distributions)
    return None if is_narrow else "its values include masks"


def roundings_of(tensors: Iterable[str], form: Form, context: Context) -> list[Rounding]:
    return [(_rounded_at(tensor, context), form) for tensor in tensors]


def region_tensors(context: Context) -> frozenset[str]:
    """Return the tensors whose rounding is probed as an error of its own."""

    def collect() -> frozenset[str]:
        sides = (side for op in context.ops if not op.linear for side in borders(op, context))
        return frozenset(name_of(value) for side in sides for value in side)

    return context.memo.get("region tensors", collect)


def _rounded_at(tensor: str, context: Context) -> str:
    """Return the tensor that sets this one's levels, looking back through ops that move values."""

    def sources() -> dict[str, str]:
        movers = (op for op in context.ops if passes_range(op, context))
        inside = (op for op in movers if op.name in region_of(context))
        return {name_of(v): name_of(op.node.inputs[0]) for op in inside for v in op.node.outputs}

    moved_from = context.memo.get("moved", sources)
    while moved_from.get(tensor) in context.calibration.distributions:
        tensor = moved_from[tensor]
    return tensor


def _values(context: Context) -> dict[str, ir.Value]:
    def by_name() -> dict[str, ir.Value]:
        return {
            name_of(v): v for model in context.network.models.values() for v in all_values(model)
        }

    return context.memo.get("values", by_name)


def _telling_range(value: ir.Value) -> tuple[float, float]:
    """Return the range outside which none of a tensor's readers tells its values apart."""
    everything = -math.inf, math.inf
    bounds = [_FLAT_BEYOND.get(node.op_type, everything) for node in readers(value)]
    lows, highs = zip(*bounds, *[everything] * (value.is_graph_output() or not bounds), strict=True)
    return min(lows), max(highs)


def passes_range(op: Op, context: Context) -> bool:
    mode = op.node.attributes.get_string("mode", "") if is_op(op.node, "Resize") else ""
    return op.node.op_type in context.target.quantizers.pass_ranges and mode != "cubic"


def _data_inputs(op: Op, context: Context) -> list[ir.Value]:
    return inputs_of(op.node)[: 1 if passes_range(op, context) else None]
