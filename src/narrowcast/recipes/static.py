"""Insert Q/DQ pairs whose ranges are fixed by calibration, where `regions` puts them.

ONNX Runtime turns a float bias into int32 as it loads a model, so a bias must always fit that type.
"""

from functools import partial
from typing import Literal

import ml_dtypes
import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import (
    input_at,
    inputs_of,
    is_op,
    name_of,
    other_input,
    sole_reader,
)
from narrowcast.graph.weights import Array, constant_of, read
from narrowcast.recipes.base import Encoding, Form, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.emitters import emitter_of, qdq
from narrowcast.recipes.emitters.base import Quantized
from narrowcast.recipes.maths.activations import input_error
from narrowcast.recipes.maths.ranges import FP8_MAX
from narrowcast.recipes.maths.rounding import expected_error
from narrowcast.recipes.ops import Op, Weight
from narrowcast.recipes.products import corrected_bias, finish_product
from narrowcast.recipes.regions import (
    borders,
    levels_of,
    quantizable_weight,
    region_of,
    region_tensors,
    roundings_of,
    why_unranged,
)
from narrowcast.targets.base import PASS_RANGES

_OPSETS = {"int8": 13, "fp8": 19}
_FP8_NOISE = 2.0**-8 / 6


class Static(Recipe):
    uses_inputs = uses_histograms = True

    def __init__(self, form: Literal["int8", "fp8"]) -> None:
        self.precision = self._form = form
        self.name = f"{form}-static"

    def ranged(self, op: Op, context: Context) -> list[str]:
        reads, writes = self._borders(op, context)
        return [name_of(value) for value in (*reads, *writes)]

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        reads, writes = self._borders(op, context)
        if not reads:
            return None
        if fault := why_unranged(self.ranged(op, context), context):
            return fault
        if not context.reaches(op, opset := _OPSETS[self._form]):
            return f"the model cannot be raised to opset {opset}"
        weights = {}
        if weight := quantizable_weight(op):
            size = weight.tensor.size + 5 * weight.shape[0] * weight.shape[2]
            weights[weight.name] = Encoding(self._key(op, weight), size)
        form: Form = self._form
        wanted, given = ({name_of(value): form for value in side} for side in (reads, writes))
        shared = roundings_of(
            filter(region_tensors(context).__contains__, wanted | given), form, context
        )
        # ONNX Runtime pools integers fast only in the layout that its integer convolutions use.
        is_pool = is_op(op.node, "MaxPool")
        return Offer(weights, wanted, given, shared, inherits_layout=is_pool, opset=opset)

    def local_error(self, op: Op, context: Context) -> float | None:
        """Estimate the op's error, without roundings in integer regions (probed apart)."""
        if quantizable_weight(op) is None:
            return 0.0
        if (product := op.product) is None or (stats := context.stats(product)) is None:
            return None
        matrix = context.columns(product.weight)
        if self._form == "fp8":
            error = _FP8_NOISE * float((stats.power * np.square(matrix).sum(2)).sum())
        else:
            error = expected_error(matrix, context.int8_grid, stats.innovation)
        if product.window is None and product.source not in region_tensors(context):
            error += input_error(stats, levels_of(product.source, self._form, context), matrix)
        return error * product.gain**2

    def prepare(self, op: Op, context: Context) -> None:
        if weight := quantizable_weight(op):
            self._encode(op, weight, context)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        node = editor.nodes[op.name]
        reads, writes = self._borders(op, context)
        for index, value in enumerate(op.node.inputs):
            if value in reads:
                node.replace_input_with(index, self._rounded(name_of(value), node, editor, context))
        if weight := quantizable_weight(op):
            self._lower_weight(op, weight, editor, context)
        if writes:
            name = name_of(op.result)
            if op.tail is not None:  # the levels end where the clamp would
                editor.replace(editor.values[name], node.outputs[0])
            levels = levels_of(name, self._form, context)
            rounded = editor.insert_after(node.outputs[0], partial(qdq.round_trip, editor, levels))
            editor.remember(rounded, self._form, rounded)

    def _rounded(self, tensor: str, reader: ir.Node, editor: Editor, context: Context) -> ir.Value:
        value, levels = editor.values[tensor], levels_of(tensor, self._form, context)
        if value.graph is not reader.graph:  # ONNX Runtime fuses no Q/DQ pair from outside a branch
            editor.move_before(reader)
            make = partial(qdq.round_trip, editor, levels, value)
            return editor.once((tensor, self._form, reader.graph), make)

        def shielded() -> ir.Value:
            # A Sum of one input ends the search for a float op between a DQ and this Q. The CPU
            # provider would also drop a Relu before an fp8 Q, and fail on a Clip there.
            is_at_risk = context.target.quantizers.rounds_between and bool(value.producer())
            is_at_risk = is_at_risk or (self._form == "fp8" and _is_clamped(value))
            return qdq.round_trip(editor, levels, editor.add("Sum", value) if is_at_risk else value)

        return editor.derive(value, self._form, shielded)

    def _lower_weight(self, op: Op, weight: Weight, editor: Editor, context: Context) -> None:
        node, product = editor.nodes[op.name], op.product
        stored, steps, shift = self._encode(op, weight, context)
        editor.move_before(node)
        narrow = editor.once(self._key(op, weight), lambda: editor.constant(stored, self._form))
        scales, bias = read(steps), None if product is None else corrected_bias(product, shift)
        if op.linear:
            rounded, emitter = inputs_of(node)[0], emitter_of(context)
            x = Quantized(*inputs_of(rounded.producer()))  # type: ignore[arg-type]
            editor.remember(x.integers, qdq.DEQUANTIZED, rounded)
            addend = None if bias is None else editor.constant(bias, "bias")
            scales = scales * np.float32(op.linear.gain)
            finish_product(op, editor, *emitter.multiply(editor, x, narrow, scales, addend))
            return
        node.replace_input_with(
            1, qdq.dequantize_weight(editor, narrow, scales, weight.output_axis)
        )
        if product is None or bias is None:
            return
        if context.target.quantizers.integer_bias:
            units = scales * np.float32(levels_of(product.source, "int8", context).scale)
            node.replace_input_with(2, qdq.integer_bias(editor, bias, units))
        else:
            node.replace_input_with(2, editor.constant(bias, "bias"))

    def _borders(self, op: Op, context: Context) -> tuple[list[ir.Value], list[ir.Value]]:
        # Where no integers arrive, `Int8Product` has fixed ranges too, with its repairs.
        is_needless = context.target.quantizers.quantized_results and not region_of(context)
        return ([], []) if is_needless else borders(op, context)

    def _key(self, op: Op, weight: Weight) -> str:
        return f"{weight.key}|{self.name}|{bool(op.linear)}"

    def _encode(self, op: Op, weight: Weight, context: Context) -> Tensors:
        def make() -> list[Array]:
            least = least_scale(weight, self._form, context)
            if self._form == "fp8":
                matrix = weight.matrix()
                scales = np.maximum(np.abs(matrix).max(1) / FP8_MAX, least).clip(1e-20)[:, None]
                narrow = (matrix / scales).clip(-FP8_MAX, FP8_MAX).astype(ml_dtypes.float8_e4m3fn)
                shift = np.zeros_like(scales)
            else:
                calibrator = context.calibrator(weight)
                rounded = context.round(weight, context.int8_grid, calibrator, least_scale=least)
                narrow, scales, shift = rounded.integers, rounded.scales, rounded.shift
            stored = np.ascontiguousarray(narrow[0]) if op.linear else weight.stored(narrow)
            return [stored, scales.ravel(), shift]

        return context.store(self._key(op, weight), make)


def _is_clamped(value: ir.Value) -> bool:
    producer = value.producer()
    while producer is not None and is_op(producer, "Slice", *PASS_RANGES):
        producer = inputs_of(producer)[0].producer()
    return is_op(producer, "Relu", "Clip")


def least_scale(weight: Weight, form: Form, context: Context) -> Array:
    """Return each filter's smallest scale at which its quantized bias still fits int32."""
    least = np.zeros(weight.shape[0] * weight.shape[2])
    for op in _users(context)[weight.key]:
        source, bias = name_of(op.node.inputs[0]), _bias(op)
        if bias.size == least.size and source in context.calibration.distributions:
            step = levels_of(source, form, context).scale
            least = np.maximum(least, 2 * np.abs(bias.ravel()) / np.float64(step * qdq.WIDEST_BIAS))
    return np.asarray(least.reshape(weight.groups, -1), np.float32)


def _users(context: Context) -> dict[str, list[Op]]:
    def collect() -> dict[str, list[Op]]:
        users: dict[str, list[Op]] = {}
        for op in context.ops:
            if weight := quantizable_weight(op):
                users.setdefault(weight.key, []).append(op)
        return users

    return context.memo.get("static users", collect)


def _bias(op: Op) -> Array:
    """Return the op's bias, or nothing. ONNX Runtime makes one of an Add that follows a MatMul."""
    if op.product is not None and op.product.bias is not None:
        return op.product.bias
    result = op.node.outputs[0]
    add = sole_reader(result, "Add") if is_op(op.node, "MatMul") else None
    tensor = constant_of(input_at(op.node, 2) if add is None else other_input(add, result))
    return np.empty(0) if tensor is None else read(tensor)
