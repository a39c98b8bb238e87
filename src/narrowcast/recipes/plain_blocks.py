"""Decode weights in blocks with standard ops, for a runtime that has no kernel for them.

`data` has the bytes as [outputs, blocks, bytes], and `steps` the scales as [outputs, blocks].
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.recipes.ops import FLOAT, Weight


def look_up(
    editor: Editor, table: Weight, data: ir.Value, steps: ir.Value, bits: int, indexes: ir.Value
) -> ir.Value:
    """Decode only the rows that are asked for, so that the table stays narrow in memory."""
    rows = [editor.add("Gather", each, indexes) for each in (data, _per_byte(editor, steps, bits))]
    shape = editor.add("Concat", editor.add("Shape", indexes), editor.ints(table.shape[1]), axis=0)
    return editor.add("Reshape", _decode(editor, rows[0], rows[1], bits), shape)


def widen(editor: Editor, weight: Weight, block: int, data: ir.Value, steps: ir.Value) -> ir.Value:
    """Return an 8-bit weight as fp32 [inputs, outputs]. The runtime folds this as it loads."""
    _, inputs, outputs = weight.shape
    # Folding takes memory for each step's result, so the bytes are transposed, not the floats.
    data, steps = (
        editor.add("Transpose", each, perm=(1, 2, 0))
        for each in (data, _per_byte(editor, steps, 8))
    )
    matrix = editor.add("Reshape", _decode(editor, data, steps, 8), editor.ints(-1, outputs))
    if inputs % block:
        return editor.add("Slice", matrix, editor.ints(0), editor.ints(inputs))
    return matrix


def _per_byte(editor: Editor, steps: ir.Value, bits: int) -> ir.Value:
    shape = editor.ints(0, 0, *[1] * (8 // bits))
    return editor.derive(steps, "per byte", partial(editor.add, "Reshape", steps, shape))


def _decode(editor: Editor, data: ir.Value, steps: ir.Value, bits: int) -> ir.Value:
    if bits == 8:
        values = editor.add("Sub", editor.cast(data, FLOAT), editor.scalar(128))
    else:  # one more lookup gives both values of a byte, at any opset
        pairs = np.stack([np.arange(256) % 16, np.arange(256) // 16], 1).astype(np.float32) - 8
        nibbles = editor.once("nibbles", lambda: editor.constant(pairs, "nibbles"))
        values = editor.add("Gather", nibbles, editor.cast(data, ir.DataType.INT32))
    return editor.add("Mul", values, steps)
