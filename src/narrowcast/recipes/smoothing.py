"""Scale an op's input per channel, where possible by changing constants that already do."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import input_at, inputs_of, is_op, name_of, readers
from narrowcast.graph.weights import Array, constant_of, read
from narrowcast.recipes.context import Context
from narrowcast.recipes.maths.activations import choose_factor
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.ops import Op, Product

ROLE = "smoothed"
MUTED = 2.0**-24
"""This scales an outlier channel to zero in 8 bits, yet keeps it exactly recoverable in fp32."""
_THIN = 64
Slot = tuple[ir.Node, int]


def factor_for(
    product: Product,
    context: Context,
    purpose: str,
    error: Callable[[InputStats, Array, Array], float],
    *,
    outliers: bool = False,
    copies: Array | None = None,
) -> Array:
    """Choose one smoothing factor for all readers of an input, so they share the scaled tensor."""
    stats = context.stats(product)
    assert stats is not None

    def choose() -> Array:
        matrices, own_error = context.reader_columns(product), partial(error, stats)
        return choose_factor(stats, matrices, own_error, outliers=outliers, copies=copies)

    return context.memo.get(("factor", product.rows_key, purpose), choose)


def smooth(editor: Editor, source: ir.Value, factor: Array, purpose: str) -> ir.Value:
    def divide() -> ir.Value:
        inverse = np.divide(1, factor, out=np.full_like(factor, MUTED), where=factor != 0)
        scaled = editor.add("Mul", source, editor.constant(inverse), dtype=ir.DataType.FLOAT)
        scaled.shape = source.shape
        return scaled

    return editor.derive(source, f"{ROLE} {purpose}", divide)


def is_free(op: Op, context: Context) -> bool:
    """Return whether the scaling folds away if all readers of the op's input choose it."""
    source, product = op.node.inputs[0], op.linear
    assert source is not None and product is not None
    products = sum(each.source == product.source for each in context.readers(product))
    if source.is_graph_output() or len(readers(source)) != products:
        return False
    return _slots(source, product.weight.shape[1], any_product=True) is not None


def fold_smoothing(editor: Editor) -> None:
    for name, role in list(editor.roles.items()):
        node = editor.nodes[name]
        if not role.startswith(ROLE) or node.graph is None:
            continue
        source, constant = inputs_of(node)
        inverse = _values(constant)
        slots = _slots(source, len(inverse)) if _is_private(source) else None
        if slots is not None:
            for holder, index in slots:
                editor.move_before(holder)
                scaled = _values(holder.inputs[index]) * inverse
                holder.replace_input_with(index, editor.constant(scaled))
            node.outputs[0].replace_all_uses_with(source)


def _slots(
    value: ir.Value, channels: int, *, any_product: bool = False, reshapes: bool = True
) -> list[Slot] | None:
    """Find constants that, if scaled along their last axis, scale the value's last axis alike."""
    node = value.producer()
    if node is None or node.outputs[0] is not value:
        return None

    def vectors(*indexes: int) -> list[Slot] | None:
        present = [(node, index) for index in indexes if input_at(node, index) is not None]
        tensors = [constant_of(node.inputs[index]) for _, index in present]
        fits = all(t is not None and t.shape.numpy() == (channels,) for t in tensors)
        return present if fits else None

    def through(index: int, *, reshapes: bool = False) -> list[Slot] | None:
        operand = node.inputs[index]
        if constant_of(operand) is not None:
            return vectors(index)
        if operand is None or not _is_private(operand):
            return None
        return _slots(operand, channels, any_product=any_product, reshapes=reshapes)

    if is_op(node, "Reshape", "Flatten", "Identity") and reshapes:
        return through(0, reshapes=True)
    if is_op(node, "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"):
        return vectors(1, 2)
    if (node.domain, node.op_type) == (CONTRIB, "SkipLayerNormalization"):
        return vectors(2, 3)
    if (node.domain, node.op_type) == (CONTRIB, "SkipSimplifiedLayerNormalization"):
        return vectors(2)
    if (node.domain, node.op_type) == (CONTRIB, "MatMulIntegerToFloat"):
        return vectors(3, 6)
    if is_op(node, "MatMul") and (weight := constant_of(node.inputs[1])) is not None:
        dims = weight.shape.numpy()
        fits = len(dims) == 2 and dims[1] == channels and (any_product or dims[0] <= _THIN)
        return [(node, 1)] if fits else None
    if is_op(node, "Mul"):
        return through(1) or through(0)
    if is_op(node, "Add"):
        left, right = through(0), through(1)
        return left + right if left and right else None
    return None


def _is_private(value: ir.Value) -> bool:
    live = [node for node in readers(value) if node.graph is not None]
    return len(live) == 1 and not value.is_graph_output()


def _values(value: ir.Value | None) -> Array:
    tensor = constant_of(value)
    assert tensor is not None, name_of(value)
    return read(tensor)
