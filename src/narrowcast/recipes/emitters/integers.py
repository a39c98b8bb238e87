"""Write ops whose every operand and result is an integer, as an NPU takes them.

Its compiler makes one integer kernel of an op that has a DQ on each operand and a Q on each result,
all of one width. A DQ that a Q follows directly becomes a conversion.
"""

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import inputs_of
from narrowcast.graph.weights import Array, read
from narrowcast.recipes.emitters import qdq
from narrowcast.recipes.emitters.base import Quantized
from narrowcast.recipes.maths.ranges import Levels, unsigned_levels
from narrowcast.recipes.ops import FLOAT

UINT8, UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)


def levels_behind(dequantized: ir.Value) -> Levels:
    """Return the levels of a DQ's result."""
    maker = dequantized.producer()
    assert maker is not None
    scale, zero = (read(value.const_value) for value in inputs_of(maker)[1:] if value.const_value)
    return Levels(float(scale), int(zero), zero.dtype)


def levels_for(numbers: Array, dtype: np.dtype) -> Levels:
    low, high = float(numbers.min(initial=0)), float(numbers.max(initial=0))
    return unsigned_levels(low, high if high > low else 1, dtype)


def stored(editor: Editor, integers: Array | ir.TensorProtocol, levels: Levels) -> ir.Value:
    scale, zero = editor.scalar(levels.scale), editor.scalar(levels.zero, levels.dtype.type)
    return qdq.dequantize(editor, Quantized(editor.constant(integers), scale, zero))


def constant(editor: Editor, numbers: Array, dtype: np.dtype) -> ir.Value:
    levels = levels_for(numbers, dtype)
    return stored(editor, levels.stored(numbers), levels)


def moved(editor: Editor, op_type: str, x: ir.Value, *others: ir.Value) -> ir.Value:
    """Add an op that only moves values, and so keeps their levels."""
    return qdq.round_trip(editor, levels_behind(x), editor.add(op_type, x, *others, dtype=FLOAT))


def multiplied(editor: Editor, x: ir.Value, factor: ir.Value, levels: Levels) -> ir.Value:
    return qdq.round_trip(editor, levels, editor.add("Mul", x, factor, dtype=FLOAT))


def dense(
    editor: Editor, x: ir.Value, width: int, operands: list[ir.Value], levels: Levels
) -> tuple[ir.Value, ir.Value]:
    """Multiply rows of any rank by a weight and add a bias, in one kernel.

    Return the result, and the product's own.
    """

    def flatten() -> tuple[ir.Value, ir.Value]:
        rows = moved(editor, "Reshape", x, editor.ints(-1, width))
        if x.shape is not None and x.shape.is_static():
            return rows, editor.ints(*x.shape.numpy()[:-1], -1)
        # After an op of ONNX Runtime's own, only the runtime knows the shape. It folds this.
        leading = editor.add("Shape", x, end=-1)
        return rows, editor.add("Concat", leading, editor.ints(-1), axis=0)

    is_flat = x.shape is not None and len(x.shape) == 2
    rows, shape = (x, None) if is_flat else editor.derive(x, "rows", flatten)
    core = editor.add("Gemm", rows, *operands, dtype=FLOAT)
    result = qdq.round_trip(editor, levels, core)
    return result if shape is None else moved(editor, "Reshape", result, shape), core
