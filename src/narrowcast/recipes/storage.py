"""Store weights in a narrow type, and widen them when the model loads. This suits any op."""

from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import name_of
from narrowcast.graph.weights import Array, constant_of, read
from narrowcast.recipes import smoothing
from narrowcast.recipes.base import Encoding, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.half_safety import constant_fault, exact_nodes
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.maths.rounding import Grid, expected_error
from narrowcast.recipes.ops import FLOAT, LARGE, Op, Weight, stored_behind, weight_at
from narrowcast.recipes.products import finish_product, swap_weight
from narrowcast.recipes.tables import table_error, table_of

_GRID = Grid(-127, 127)
_HALF = ir.DataType.FLOAT16
_HALF_NOISE = 2.0**-22 / 6
"""This is the mean squared relative error of rounding to 11 significant bits."""


class Int8Storage(Recipe):
    """Store int8 weights with a scale per output and, where it helps, a factor per input."""

    name = "int8-weights"
    precision = "int8"
    computes_low = False
    only_stores = True
    uses_inputs = True

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        weights = self._weights(op, context)
        if not weights:
            return None
        if not all(_is_finite(weight.name, weight.tensor, context) for weight in weights.values()):
            return "its weight holds infinities or mask values"
        return Offer({w.name: Encoding(self._key(w), _size(w)) for w in weights.values()})

    def local_error(self, op: Op, context: Context) -> float | None:
        if table := table_of(op):
            return table_error(op, table, _GRID, self._factor(table, context), context)
        if (product := op.product) is None or (stats := context.stats(product)) is None:
            return None
        if [w.key for w in self._weights(op, context).values()] != [product.weight.key]:
            return None  # another reader chose the layout
        matrix, factor = context.columns(product.weight), self._factor(product.weight, context)
        return _error(stats, matrix, factor) * product.gain**2

    def prepare(self, op: Op, context: Context) -> None:
        for weight in self._weights(op, context).values():
            self._encode(weight, context)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        node = editor.nodes[op.name]
        editor.move_before(node)
        for index, weight in self._weights(op, context).items():
            tensors = self._encode(weight, context)
            integers, *scales = editor.shared_constants(self._key(weight), tensors)
            if table_of(op):  # only the rows that are looked up get widened
                rows = editor.add("Gather", integers, node.inputs[1])
                scales[0] = editor.add("Gather", scales[0], node.inputs[1])
                finish_product(op, editor, _widen(editor, scales, rows), rows)
            else:
                hidden = context.target.quantizers.finds_stored_weights
                widen = partial(_widen, editor, scales, integers, hidden=hidden)
                swap_weight(editor, node, index, self._key(weight), widen)

    def _weights(self, op: Op, context: Context) -> dict[int, Weight]:
        if not _may_store(op, context):
            return {}
        found = {index: weight_at(op.node, index) for index in range(len(op.node.inputs))}
        layouts = context.memo.get("layouts", partial(_layouts, context))
        shared = {index: layouts[weight.name] for index, weight in found.items() if weight}
        return {i: w for i, w in shared.items() if _size(w) < w.tensor.nbytes / 2}

    def _key(self, weight: Weight) -> str:
        return f"{weight.key}|{self.name}"

    def _factor(self, weight: Weight, context: Context) -> Array | None:
        product = context.calibrator(weight)
        if product is None or product.window is not None:
            return None
        return smoothing.factor_for(product, context, self.name, _error)

    def _encode(self, weight: Weight, context: Context) -> Tensors:
        def make() -> list[Array]:
            factor = self._factor(weight, context)
            rounded = context.round(weight, _GRID, context.calibrator(weight), factor=factor)
            along = [1] * len(weight.tensor.shape)
            along[weight.output_axis] = -1
            arrays = [weight.stored(rounded.integers), rounded.scales.reshape(along)]
            if factor is not None:
                arrays.append((1 / factor).reshape((-1, 1) if weight.output_axis else -1))
            return arrays

        return context.store(self._key(weight), make)


class HalfStorage(Recipe):
    name = "fp16-weights"
    precision = "fp16"
    computes_low = False
    only_stores = True

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        constants = dict(self._constants(op, context).values())
        if not constants or context.keep_fp32_weights:
            return None
        encodings = {n: half_encoding(n, t, _HALF) for n, t in constants.items()}
        faults = (constant_fault(name, t, _HALF, context) for name, t in constants.items())
        return next(filter(None, faults), None) or Offer(encodings)

    def local_error(self, op: Op, context: Context) -> float | None:
        if (table := table_of(op)) and not op.in_loop:
            return _HALF_NOISE * float(np.square(context.columns(table)).sum()) / table.shape[2]
        if (product := op.product) is None or (stats := context.stats(product)) is None:
            return None
        energy = np.square(context.columns(product.weight), dtype=np.float64).sum(2)
        return _HALF_NOISE * float((stats.power * energy).sum()) * product.gain**2

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        node = editor.nodes[op.name]
        editor.move_before(node)
        for index, (name, _) in self._constants(op, context).items():
            narrow = half_constant(editor, editor.values[name], _HALF, context)
            if table_of(op):
                rows = editor.add("Gather", narrow, node.inputs[1], dtype=_HALF)
                finish_product(op, editor, editor.cast(rows, FLOAT), rows)
            else:
                widen = partial(editor.cast, narrow, FLOAT)
                swap_weight(editor, node, index, self.name, widen)

    def _constants(self, op: Op, context: Context) -> dict[int, tuple[str, ir.TensorProtocol]]:
        if not _may_store(op, context):
            return {}
        if op.product is not None:  # a bias is too small a share to be worth a node
            inputs = {1: op.node.inputs[1]}
        else:
            inputs = dict(enumerate(op.node.inputs))
        stored = {index: stored_behind(value) for index, value in inputs.items()}
        tensors = {index: constant_of(value) for index, value in stored.items()}
        return {
            index: (name_of(stored[index]), tensor)
            for index, tensor in tensors.items()
            if tensor is not None and tensor.dtype == FLOAT and tensor.size >= 4 * LARGE
        }


def half_encoding(name: str, tensor: ir.TensorProtocol, dtype: ir.DataType) -> Encoding:
    return Encoding(f"{name}|{dtype.name}|{tensor.shape}", tensor.nbytes // 2)


def half_constant(
    editor: Editor, stored: ir.Value, dtype: ir.DataType, context: Context
) -> ir.Value:
    """Return an initializer in half precision, which is stored once for all its readers."""
    tensor = stored.const_value
    assert tensor is not None

    def convert() -> ir.Value:
        key = half_encoding(name_of(stored), tensor, dtype).key
        (narrow,) = context.store(key, lambda: [read(tensor).astype(dtype.numpy())])
        return editor.constant(narrow, dtype.name.lower())

    return editor.derive(stored, f"stored {dtype.name}", convert)


def _may_store(op: Op, context: Context) -> bool:
    """Rule out ops that must stay exact, and custom ops, which may need plain initializers."""
    exact = op.name in exact_nodes(context) and table_of(op) is None
    # A table of angles has a row for each position, and the samples reach only the first few.
    rotates = op.node.op_type in ("GroupQueryAttention", "RotaryEmbedding")
    return op.node.domain in ("", CONTRIB) and not exact and not rotates


def _layouts(context: Context) -> dict[str, Weight]:
    """Choose one layout per initializer, a table's first, so that a tied weight is stored once."""
    layouts = {table.name: table for op in context.ops if (table := table_of(op))}
    for op in context.ops:
        for weight in filter(None, (weight_at(op.node, i) for i in range(len(op.node.inputs)))):
            layouts.setdefault(weight.name, weight)
    return layouts


def _size(weight: Weight) -> int:
    groups, inputs, outputs = weight.shape
    is_matrix = len(weight.tensor.shape) == 2
    return weight.tensor.size + 4 * groups * outputs + 4 * inputs * is_matrix


def _error(stats: InputStats, matrix: Array, factor: Array | None) -> float:
    return expected_error(matrix, _GRID, stats.innovation, factor)


def _is_finite(name: str, tensor: ir.TensorProtocol, context: Context) -> bool:
    return constant_fault(name, tensor, ir.DataType.BFLOAT16, context) is None


def _widen(
    editor: Editor, scales: list[ir.Value], integers: ir.Value, *, hidden: bool = False
) -> ir.Value:
    """Dequantize with Cast and Mul, which work at every opset and are folded at load time."""
    value = editor.cast(integers, FLOAT)
    if hidden:
        value = editor.add("Floor", value, dtype=FLOAT)
    for scale in scales:
        value = editor.add("Mul", value, scale, dtype=FLOAT)
    return value
