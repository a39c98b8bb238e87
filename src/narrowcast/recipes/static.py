"""Insert Q/DQ pairs whose ranges are fixed by calibration.

On the CPU, neighbouring ops pass integers to each other, so only a region's borders convert.
TensorRT wants signed values and float biases, and it finds the regions by itself. ONNX Runtime
turns such a bias into int32 as it loads the model, so on every target a bias must fit that type.
"""

from functools import partial
from typing import Literal

import ml_dtypes
import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import (
    input_at,
    inputs_of,
    int_attribute,
    is_op,
    name_of,
    other_input,
    sole_reader,
)
from narrowcast.graph.weights import Array, constant_of, read
from narrowcast.recipes.base import NEEDS_CALIBRATION, Encoding, Form, Offer, Recipe, Rounding
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.maths.activations import output_error
from narrowcast.recipes.maths.ranges import FP8_MAX, Levels, fp8_levels, int8_levels
from narrowcast.recipes.maths.rounding import expected_error
from narrowcast.recipes.ops import FLOAT, Op, Weight, weight_at
from narrowcast.recipes.products import corrected_bias, finish_product, multiply_integers

_ARITHMETIC = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu")
_MOVERS = ("MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Resize")
"""These ops only move values, so their output keeps the quantization levels of their input."""
_OPSETS = {"int8": 13, "fp8": 19}
_FP8_NOISE = 2.0**-8 / 6
_WIDEST_RANGE = 1e20
_WIDEST_BIAS = 2.0**30


class Static(Recipe):
    uses_inputs = uses_histograms = True

    def __init__(self, form: Literal["int8", "fp8"]) -> None:
        self.precision = self._form = form
        self.name = self.family = f"{form}-static"

    def ranged(self, op: Op, context: Context) -> list[str]:
        reads, writes = self._borders(op, context)
        return [name_of(value) for value in (*reads, *writes)]

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        reads, writes = self._borders(op, context)
        if not reads:
            return None
        distributions = [
            context.calibration.distributions.get(name) for name in self.ranged(op, context)
        ]
        if any(observed is None for observed in distributions):
            return NEEDS_CALIBRATION
        if not all(observed and observed.peak < _WIDEST_RANGE for observed in distributions):
            return "its values include masks"
        if not context.reaches(op, opset := _OPSETS[self._form]):
            return f"the model cannot be raised to opset {opset}"
        weights = {}
        if weight := _weight(op):
            size = weight.tensor.size + 5 * weight.shape[0] * weight.shape[2]
            weights[weight.name] = Encoding(self._key(op, weight, context), size)
        form: Form = self._form
        wanted, given = ({name_of(value): form for value in side} for side in (reads, writes))
        # ONNX Runtime pools integers fast only in the layout that its integer convolutions use.
        return Offer(weights, wanted, given, inherits_layout=is_op(op.node, "MaxPool"), opset=opset)

    def local_error(self, op: Op, context: Context) -> float | None:
        """Estimate the op's error, without roundings in integer regions (probed apart)."""
        if _weight(op) is None:
            return 0.0
        if (product := op.product) is None or (stats := context.stats(product)) is None:
            return None
        matrix = context.columns(product.weight)
        if self._form == "fp8":
            error = _FP8_NOISE * float((stats.power * np.square(matrix).sum(2)).sum())
        else:
            error = expected_error(matrix, context.int8_grid, stats.innovation)
        if product.window is None and product.source not in region_tensors(context):
            levels = levels_of(product.source, self._form, context)
            excess = np.maximum(stats.highs - levels.round(stats.highs), 0).max(0) ** 2
            noise = np.square(levels.round(stats.example_rows) - stats.example_rows).mean(0)
            error += output_error(noise + excess / len(stats.example_rows), matrix)
        return error * product.gain**2

    def prepare(self, op: Op, context: Context) -> None:
        if weight := _weight(op):
            self._encode(op, weight, context)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        node = editor.nodes[op.name]
        reads, writes = self._borders(op, context)
        for index, value in enumerate(op.node.inputs):
            if value in reads:
                node.replace_input_with(index, self._rounded(name_of(value), node, editor, context))
        if weight := _weight(op):
            self._lower_weight(op, weight, editor, context)
        if writes:
            name = name_of(op.result)
            if op.tail is not None:  # the levels end where the clamp would
                editor.replace(editor.values[name], node.outputs[0])
            levels = levels_of(name, self._form, context)
            rounded = editor.insert_after(node.outputs[0], partial(_round_trip, editor, levels))
            editor.remember(rounded, self._form, rounded)

    def _rounded(self, tensor: str, reader: ir.Node, editor: Editor, context: Context) -> ir.Value:
        if (value := editor.values[tensor]).graph is reader.graph:
            return as_rounded(editor, tensor, self._form, context)
        editor.move_before(reader)  # ONNX Runtime fuses no Q/DQ pair from outside a branch
        make = partial(_round_trip, editor, levels_of(tensor, self._form, context), value)
        return editor.once((tensor, self._form, reader.graph), make)

    def _lower_weight(self, op: Op, weight: Weight, editor: Editor, context: Context) -> None:
        node, product = editor.nodes[op.name], op.product
        stored, scales, shift = self._encode(op, weight, context)
        editor.move_before(node)
        narrow = editor.once(
            self._key(op, weight, context), lambda: editor.constant(stored, self._form)
        )
        bias = None if product is None else corrected_bias(product, shift)
        if op.linear and context.target.int8.integer_regions:
            # Between DQs, ONNX Runtime would fuse a product and its bias into a Gemm in fp32.
            rows, scale, zero = inputs_of(node)[0].producer().inputs  # type: ignore[union-attr]
            steps = editor.constant(read(scales) * np.float32(op.linear.gain))
            addends = [] if bias is None else [None, editor.constant(bias, "bias")]
            result = multiply_integers(editor, rows, narrow, scale, steps, zero, *addends)
            finish_product(op, editor, result, result)
            return
        axis = _axis_as_read(op, weight, context)
        node.replace_input_with(1, _dequantize(editor, narrow, read(scales), axis))
        if product is None or bias is None:
            return
        holder, index = node, 2
        if node.op_type == "MatMul":
            holder = editor.nodes[name_of(op.tail)]
            index = holder.inputs.index(other_input(holder, node.outputs[0]))
        elif node.op_type == "Gemm":
            node.attributes.pop("beta", None)
        if context.target.int8.integer_regions:
            units = read(scales) * np.float32(levels_of(product.source, "int8", context).scale)
            counts = np.rint(bias / np.maximum(units, 1e-37)).clip(-_WIDEST_BIAS, _WIDEST_BIAS)
            addend = _dequantize(editor, editor.constant(counts.astype(np.int32)), units, 0)
        else:
            addend = editor.constant(bias, "bias")
        holder.replace_input_with(index, addend)

    def _borders(self, op: Op, context: Context) -> tuple[list[ir.Value], list[ir.Value]]:
        """Return the op's 8-bit inputs and outputs. No inputs means that it does not apply."""
        if op.in_loop:
            return [], []
        has_regions = context.target.int8.integer_regions
        if _weight(op) is not None:
            # Where no integers arrive, `Int8Product` has fixed ranges too, with its repairs.
            if op.linear and has_regions and not has_region(context):
                return [], []
            return inputs_of(op.node)[:1], [op.result] if has_regions and not op.linear else []
        if has_regions and op.name in _region(context):
            return _data_inputs(op.node), [op.result]
        return [], []

    def _key(self, op: Op, weight: Weight, context: Context) -> str:
        return f"{weight.key}|{self.name}|{_axis_as_read(op, weight, context)}"

    def _encode(self, op: Op, weight: Weight, context: Context) -> Tensors:
        def make() -> list[Array]:
            least = _least_scale(weight, self._form, context)
            if self._form == "fp8":
                matrix = weight.matrix()
                scales = np.maximum(np.abs(matrix).max(1) / FP8_MAX, least).clip(1e-20)[:, None]
                narrow = (matrix / scales).clip(-FP8_MAX, FP8_MAX).astype(ml_dtypes.float8_e4m3fn)
                shift = np.zeros_like(scales)
            else:
                calibrator = context.calibrator(weight)
                rounded = context.round(weight, context.int8_grid, calibrator, least_scale=least)
                narrow, scales, shift = rounded.integers, rounded.scales, rounded.shift
            stored = weight.stored(narrow)
            if _axis_as_read(op, weight, context) != weight.output_axis:
                stored = np.ascontiguousarray(stored.T)
            return [stored, scales.ravel(), shift]

        return context.store(self._key(op, weight, context), make)


def rounded_at(tensor: str, context: Context) -> str:
    """Return the tensor that sets this one's levels, looking back through data movement ops."""
    while (source := _moved_from(context).get(tensor)) in context.calibration.distributions:
        tensor = source or tensor
    return tensor


def levels_of(tensor: str, form: Form, context: Context) -> Levels:
    def choose() -> Levels:
        observed = context.calibration.distributions[rounded_at(tensor, context)]
        if form == "fp8":
            return fp8_levels(observed)
        return int8_levels(observed, symmetric=not context.target.int8.integer_regions)

    return context.memo.get(("levels", tensor, form), choose)


def as_rounded(editor: Editor, tensor: str, form: Form, context: Context) -> ir.Value:
    value, levels = editor.values[tensor], levels_of(tensor, form, context)

    def make() -> ir.Value:
        # ONNX Runtime quantizes whatever it finds between a DQ and a Q, looking past clamps and
        # reshapes. Its CPU provider also drops a Relu before an fp8 Q, and fails on a Clip there.
        # A Sum of one input ends its search.
        has_regions = context.target.int8.integer_regions
        is_guarded = value.producer() if has_regions else form == "fp8" and _is_clamped(value)
        return _round_trip(editor, levels, editor.add("Sum", value) if is_guarded else value)

    return editor.derive(value, form, make)


def roundings_of(offer: Offer, context: Context) -> list[Rounding]:
    """Return the roundings in an integer region that an offer relies on. Ops may share them."""
    narrow = [(tensor, form) for tensor, form in offer.forms.items() if form in ("int8", "fp8")]
    return [(rounded_at(t, context), form) for t, form in narrow if t in region_tensors(context)]


def has_region(context: Context) -> bool:
    return bool(_region(context))


def region_tensors(context: Context) -> frozenset[str]:
    """Return the tensors whose rounding is probed as an error of its own."""

    def collect() -> frozenset[str]:
        recipe = Static("int8")
        names = {name for op in context.ops if not op.linear for name in recipe.ranged(op, context)}
        return frozenset(names)

    return context.memo.get("region tensors", collect)


def _is_clamped(value: ir.Value) -> bool:
    producer = value.producer()
    while producer is not None and is_op(producer, "Slice", *_MOVERS):
        producer = inputs_of(producer)[0].producer()
    return is_op(producer, "Relu", "Clip")


def _weight(op: Op) -> Weight | None:
    if op.product is not None:
        return op.product.weight
    plain = is_op(op.node, "ConvTranspose") and int_attribute(op.node, "group", 1) == 1
    bias = input_at(op.node, 2)
    return weight_at(op.node, 1) if plain and (bias is None or constant_of(bias)) else None


def _axis_as_read(op: Op, weight: Weight, context: Context) -> int:
    """Return the weight's output axis as the op reads it, after any Transpose of a tied weight."""
    if op.linear and context.target.int8.integer_regions:
        return 1
    direct = constant_of(op.node.inputs[1]) is not None
    return weight.output_axis if direct else 1 - weight.output_axis


def _least_scale(weight: Weight, form: Form, context: Context) -> Array:
    """Return each filter's smallest scale at which its quantized bias still fits int32."""
    least = np.zeros(weight.shape[0] * weight.shape[2])
    for op in _users(context)[weight.key]:
        source, bias = name_of(op.node.inputs[0]), _bias(op)
        if bias.size == least.size and source in context.calibration.distributions:
            step = levels_of(source, form, context).scale
            least = np.maximum(least, 2 * np.abs(bias.ravel()) / np.float64(step * _WIDEST_BIAS))
    return np.asarray(least.reshape(weight.groups, -1), np.float32)


def _users(context: Context) -> dict[str, list[Op]]:
    def collect() -> dict[str, list[Op]]:
        users: dict[str, list[Op]] = {}
        for op in context.ops:
            if weight := _weight(op):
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


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    return inputs_of(node)[: 1 if is_op(node, *_MOVERS) else None]


def _region(context: Context) -> frozenset[str]:
    """Find the convolutions, and the light ops that integer tensors can reach from them."""

    def grow() -> frozenset[str]:
        names, reached = set[str](), set[ir.Value]()
        for op in context.ops:
            node, inputs = op.node, _data_inputs(op.node)
            heavy = is_op(node, "Conv", "ConvTranspose") and _weight(op) is not None
            light = is_op(node, *_ARITHMETIC, *_MOVERS) and len(node.outputs) == 1
            light &= node.attributes.get_string("mode", "nearest") == "nearest"
            light &= all(constant_of(v) is None and tensor_type(v) == FLOAT for v in inputs)
            if not op.in_loop and (heavy or (light and reached.issuperset(inputs))):
                names.add(op.name)
                reached.add(op.result)
        return frozenset(names)

    return context.memo.get("region", grow)


def _moved_from(context: Context) -> dict[str, str]:
    def collect() -> dict[str, str]:
        region = _region(context) if context.target.int8.integer_regions else frozenset()
        movers = [op for op in context.ops if op.name in region and is_op(op.node, *_MOVERS)]
        return {name_of(op.result): name_of(op.node.inputs[0]) for op in movers}

    return context.memo.get("moved", collect)


def _round_trip(editor: Editor, levels: Levels, value: ir.Value) -> ir.Value:
    scale = editor.constant(np.array(levels.scale, np.float32), "scale")
    zero = editor.constant(np.array(levels.zero, levels.dtype), "zero")
    narrow = editor.add("QuantizeLinear", value, scale, zero, dtype=zero.dtype)
    wide = editor.add("DequantizeLinear", narrow, scale, zero, dtype=FLOAT)
    narrow.shape = wide.shape = value.shape
    return wide


def _dequantize(editor: Editor, narrow: ir.Value, scales: Array, axis: int) -> ir.Value:
    assert narrow.dtype is not None
    zeros = editor.constant(np.zeros(len(scales), narrow.dtype.numpy()), "zero")
    steps = editor.constant(scales, "scale")
    return editor.add("DequantizeLinear", narrow, steps, zeros, dtype=FLOAT, axis=axis)
