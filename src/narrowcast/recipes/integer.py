"""Give any op integer operands and results, for a target that computes in nothing else."""

import math
from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import input_at, is_op, name_of, readers
from narrowcast.graph.weights import Array, constant_of, read
from narrowcast.recipes.base import Encoding, Form, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.emitters import integers, qdq
from narrowcast.recipes.emitters.integers import UINT8, UINT16
from narrowcast.recipes.int8_products import Int8Product
from narrowcast.recipes.integer_tables import look_up, look_up_error, table_key
from narrowcast.recipes.maths.activations import fixed_levels, input_error
from narrowcast.recipes.maths.ranges import unsigned_levels
from narrowcast.recipes.maths.rounding import expected_error
from narrowcast.recipes.ops import FLOAT, Op, Product, Weight
from narrowcast.recipes.products import corrected_bias, finish_product
from narrowcast.recipes.regions import (
    WIDEST_RANGE,
    levels_of,
    passes_range,
    quantizable_weight,
    roundings_of,
    why_unranged,
)
from narrowcast.recipes.static import least_scale
from narrowcast.recipes.tables import table_of

_TYPES: dict[Form, np.dtype] = {"int8": UINT8, "int16": UINT16}
_WITH_SETTINGS = ("Clip", "Pad", "Resize", "Dropout")
"""The further float inputs of these ops are settings, not operands."""
_LEAST_MULTIPLIER = 2.0**-20
"""With a smaller factor from its sums to its result, a 16-bit kernel gives noise, as for a pruned
filter. Weights that are rounded so coarsely move the result by a fraction of a step."""
_SMOOTHED = Int8Product("fixed", "smooth")
_SCALED = "scaled by channel"


class Integer(Recipe):
    """Weights have 8 bits, with a scale for each output. All else has the recipe's width."""

    uses_inputs = uses_histograms = True

    def __init__(self, form: Literal["int8", "int16"], *repairs: str) -> None:
        """With `narrow`, the second operand has 8 bits and one range, and a third is a bias."""
        self.name = "+".join([plain := f"{form}-integer", *repairs])
        self.precision = self._form = form
        self.computes_low = form == "int8"
        self._is_narrow, self._smooths = "narrow" in repairs, "smooth" in repairs
        self.stands_in_for = plain if self._is_narrow else None
        self.activations = "int16" if self._smooths else None

    def ranged(self, op: Op, context: Context) -> list[str]:
        return [*self._reads(op), *map(name_of, _results(op))]

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        if not (ranged := self.ranged(op, context)):
            return None
        if self._smooths and context.stats(op.linear) is None:
            return None
        if self._is_narrow and 1 not in self._operands(op):
            return None
        if not all(np.abs(read(t)).max(initial=0) < WIDEST_RANGE for t in _light_constants(op)):
            return "its constants include masks"
        if fault := why_unranged(ranged, context):
            return fault
        weights = {}
        if weight := quantizable_weight(op) or table_of(op):
            size = weight.tensor.size + 5 * weight.shape[0] * weight.shape[2]
            weights[weight.name] = Encoding(self._key(op, weight), size)
        reads, writes = self._reads(op), dict.fromkeys(map(name_of, _results(op)), self._form)
        own = {*writes} if table_of(op) else {*reads} if _rounds_alone(op, context) else set()
        narrow = (t for t, form in [*reads.items(), *writes.items()] if form == "int8")
        roundings = roundings_of((t for t in narrow if t not in own), "int8", context)
        prepares = {_SCALED: True} if self._smooths else {}
        return Offer(weights, reads, dict(writes), roundings, prepares)

    def local_error(self, op: Op, context: Context) -> float | None:
        if self._smooths:
            return _SMOOTHED.local_error(op, context)
        if table := table_of(op):
            return look_up_error(op, table, self._form, context)
        product, stats = op.product, context.stats(op.product)
        if product is None or stats is None or self._is_narrow:
            is_coarse = self._form == "int8" or self._is_narrow or quantizable_weight(op)
            stored = (constant_of(op.node.inputs[index]) for index in self._operands(op))
            return None if is_coarse and any(t and t.size > 1 for t in stored) else 0.0
        matrix = context.columns(product.weight)
        error = expected_error(matrix, context.int8_grid, stats.innovation)
        if self._form == "int8" and _rounds_alone(op, context):
            error += input_error(stats, levels_of(product.source, "int8", context), matrix)
        return error * product.gain**2

    def prepare(self, op: Op, context: Context) -> None:
        if weight := quantizable_weight(op):
            self._encode(op, weight, context)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        node = editor.nodes[op.name]
        editor.move_before(node)
        for index, form in self._operands(op).items():
            if constant_of(value := op.node.inputs[index]) is None:
                node.replace_input_with(index, _in_form(name_of(value), form, editor, context))
        if table := table_of(op):
            return self._finish(op, editor, *look_up(op, table, self._form, editor, context))
        if weight := quantizable_weight(op):
            return self._lower_product(op, weight, editor, context)
        for index, form in self._operands(op).items():
            if (tensor := constant_of(op.node.inputs[index])) is None:
                continue
            if self._is_narrow and index == 2:
                x, gain = (integers.levels_behind(v).scale for v in node.inputs[:2] if v)
                stored = qdq.integer_bias(editor, read(tensor), np.array(x * gain, np.float32))
            else:
                stored = integers.constant(editor, _for_each_row(op, read(tensor)), _TYPES[form])
            node.replace_input_with(index, stored)
        return self._round_results(op, editor, context)

    def _operands(self, op: Op) -> dict[int, Form]:
        """Return the form of each float input that holds data, by its position."""
        inputs = op.node.inputs[: 1 if is_op(op.node, *_WITH_SETTINGS) else None]
        forms: dict[int, Form] = {
            index: self._form for index, value in enumerate(inputs) if tensor_type(value) == FLOAT
        }
        if self._is_narrow and 1 in forms:
            forms[1] = "int8"
        if self._smooths and 0 in forms:
            forms[0] = "int16"
        return forms

    def _reads(self, op: Op) -> dict[str, Form]:
        operands = ((op.node.inputs[index], form) for index, form in self._operands(op).items())
        return {name_of(value): form for value, form in operands if constant_of(value) is None}

    def _round_results(self, op: Op, editor: Editor, context: Context) -> None:
        node = editor.nodes[op.name]
        if op.tail is not None:  # the levels end where the clamp would
            editor.replace(editor.values[name_of(op.result)], node.outputs[0])
        for name in map(name_of, _results(op)):
            if passes_range(op, context) and node.inputs[0] is not None:
                levels = integers.levels_behind(node.inputs[0])
            else:
                levels = levels_of(name, self._form, context)
            rounded = editor.insert_after(
                editor.values[name], partial(qdq.round_trip, editor, levels)
            )
            editor.remember(rounded, self._form, rounded)

    def _lower_product(self, op: Op, weight: Weight, editor: Editor, context: Context) -> None:
        node, product = editor.nodes[op.name], op.product
        x = node.inputs[0]
        assert x is not None
        if self._smooths and product is not None:
            x = editor.derive(x, _SCALED, partial(_smoothed, x, product, editor, context))
        narrow, steps, shift = self._encode(op, weight, context)
        scales = read(steps) * np.float32(product.gain if product else 1)
        scales = np.asarray(scales[0]) if self._is_narrow else scales
        stored = editor.once(self._key(op, weight), lambda: editor.constant(narrow, "int8"))
        axis = 1 if op.linear else weight.output_axis
        operands = [qdq.dequantize_weight(editor, stored, scales, axis)]
        given = constant_of(input_at(op.node, 2))
        bias = corrected_bias(product, shift) if product else None if given is None else read(given)
        if bias is not None:
            units = np.asarray(scales * np.float32(integers.levels_behind(x).scale))
            operands.append(qdq.integer_bias(editor, bias, units))
        if not op.linear:
            for index, operand in enumerate(operands, 1):
                node.replace_input_with(index, operand)
            return self._round_results(op, editor, context)
        levels = levels_of(name_of(op.result), self._form, context)
        return self._finish(
            op, editor, *integers.dense(editor, x, weight.shape[1], operands, levels)
        )

    def _finish(self, op: Op, editor: Editor, result: ir.Value, core: ir.Value) -> None:
        finish_product(op, editor, result, core)
        editor.remember(result, self._form, result)

    def _key(self, op: Op, weight: Weight) -> str:
        """Both widths share a product's weight."""
        if table_of(op):
            return table_key(weight, self._form)
        rows = op.linear.rows_key if op.linear and self._smooths else bool(op.linear)
        return f"{weight.key}|integer|{self._is_narrow}|{rows}"

    def _encode(self, op: Op, weight: Weight, context: Context) -> Tensors:
        def make() -> list[Array]:
            least, grid = least_scale(weight, "int16", context), context.int8_grid
            ends = op.node.inputs[0], op.result
            step, result_step = (levels_of(name_of(v), "int16", context).scale for v in ends)
            least = np.maximum(least, np.float32(_LEAST_MULTIPLIER * result_step / step))
            if self._is_narrow:
                least[:] = max(least.max(), np.abs(read(weight.tensor)).max() / grid.high)
            factor = _factor(op.linear, context) if op.linear and self._smooths else None
            by = op.product if self._smooths else context.calibrator(weight)
            rounded = context.round(weight, grid, by, least_scale=least, factor=factor)
            narrow = rounded.integers[0] if op.linear else weight.stored(rounded.integers)
            return [np.ascontiguousarray(narrow), rounded.scales.ravel(), rounded.shift]

        return context.store(self._key(op, weight), make)


def _results(op: Op) -> list[ir.Value]:
    made = (op.tail or op.node).outputs
    return [v for v in made if tensor_type(v) == FLOAT and (v.uses() or v.is_graph_output())]


def _for_each_row(op: Op, numbers: Array) -> Array:
    """Before a norm, the backend adds position embeddings wrongly if a batch must share them."""
    shape = op.result.shape
    is_shared = (
        shape is not None and shape.is_static() and numbers.size == math.prod(shape.numpy()[1:])
    )
    if shape is None or not is_shared or numbers.ndim < 2 or not is_op(op.node, "Add"):
        return numbers
    return np.broadcast_to(numbers, shape.numpy())


def _light_constants(op: Op) -> list[ir.TensorProtocol]:
    is_light = not (quantizable_weight(op) or table_of(op) or is_op(op.node, *_WITH_SETTINGS))
    return [t for t in map(constant_of, op.node.inputs) if is_light and t and t.dtype == FLOAT]


def _rounds_alone(op: Op, context: Context) -> bool:
    """Return whether a product's input also has other readers, which its rounding spares."""
    source = op.node.inputs[0]
    if op.linear is None or source is None or context.stats(op.linear) is None:
        return False
    return source.is_graph_output() or len(readers(source)) > len(context.readers(op.linear))


def _in_form(tensor: str, form: Form, editor: Editor, context: Context) -> ir.Value:
    value, levels = editor.values[tensor], levels_of(tensor, form, context)
    return editor.derive(value, form, partial(qdq.round_trip, editor, levels, value))


def _factor(product: Product, context: Context) -> Array:
    """Return the smoothing factor, moved to where its inverse is exact in 16 bits."""
    inverse = 1 / _SMOOTHED.factor(product, context)
    levels = integers.levels_for(inverse, UINT16)
    return np.asarray(1 / np.maximum(levels.round(inverse), levels.scale), np.float32)


def _smoothed(x: ir.Value, product: Product, editor: Editor, context: Context) -> ir.Value:
    factor, stats = _factor(product, context), context.stats(product)
    assert stats is not None
    narrow = fixed_levels(stats, factor)
    low, high = -narrow.zero * narrow.scale, (255 - narrow.zero) * narrow.scale
    inverse = integers.constant(editor, 1 / factor, UINT16)
    wide = integers.multiplied(editor, x, inverse, unsigned_levels(low, high, UINT16))
    wide.shape = x.shape
    return qdq.round_trip(editor, narrow, wide)
