"""Give tensors their quantizers, by a target's rules. The ops that read a tensor share its own."""

import onnx_ir as ir

from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import input_at, inputs_of, int_attribute, is_op, name_of
from narrowcast.graph.weights import constant_of
from narrowcast.recipes.base import Form, Offer, Rounding
from narrowcast.recipes.context import Context
from narrowcast.recipes.maths.ranges import Levels, fp8_levels, int8_levels
from narrowcast.recipes.ops import FLOAT, Op, Weight, weight_at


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
        observed = context.calibration.distributions[_rounded_at(tensor, context)]
        if form == "fp8":
            return fp8_levels(observed)
        return int8_levels(observed, symmetric=context.target.quantizers.signed)

    return context.memo.get(("levels", tensor, form), choose)


def roundings_of(offer: Offer, context: Context) -> list[Rounding]:
    """Return the roundings in an integer region that an offer relies on. Ops may share them."""
    narrow = [(tensor, form) for tensor, form in offer.forms.items() if form in ("int8", "fp8")]
    return [(_rounded_at(t, context), form) for t, form in narrow if t in region_tensors(context)]


def region_tensors(context: Context) -> frozenset[str]:
    """Return the tensors whose rounding is probed as an error of its own."""

    def collect() -> frozenset[str]:
        sides = (side for op in context.ops if not op.linear for side in borders(op, context))
        return frozenset(name_of(value) for side in sides for value in side)

    return context.memo.get("region tensors", collect)


def _rounded_at(tensor: str, context: Context) -> str:
    """Return the tensor that sets this one's levels, looking back through ops that move values."""

    def sources() -> dict[str, str]:
        movers = (op for op in context.ops if _passes_range(op, context))
        inside = (op for op in movers if op.name in region_of(context))
        return {name_of(op.result): name_of(op.node.inputs[0]) for op in inside}

    moved_from = context.memo.get("moved", sources)
    while moved_from.get(tensor) in context.calibration.distributions:
        tensor = moved_from[tensor]
    return tensor


def _passes_range(op: Op, context: Context) -> bool:
    return op.node.op_type in context.target.quantizers.pass_ranges


def _data_inputs(op: Op, context: Context) -> list[ir.Value]:
    return inputs_of(op.node)[: 1 if _passes_range(op, context) else None]
