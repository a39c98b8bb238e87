"""Decode weights in blocks with standard ops, for a runtime that has no kernel for them."""

from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.recipes.emitters.base import BlockWeight
from narrowcast.recipes.ops import FLOAT


def look_up(editor: Editor, table: BlockWeight, indexes: ir.Value) -> ir.Value:
    """Decode only the rows that are asked for, so that the table stays narrow in memory."""
    steps, width = _per_byte(editor, table.scales, table.bits), table.weight.shape[1]
    rows = [editor.add("Gather", each, indexes) for each in (table.data, steps)]
    shape = editor.add("Concat", editor.add("Shape", indexes), editor.ints(width), axis=0)
    return editor.add("Reshape", _decode(editor, rows[0], rows[1], table.bits), shape)


def widen(editor: Editor, weight: BlockWeight) -> ir.Value:
    """Return an 8-bit weight as fp32 [inputs, outputs]. The runtime folds this as it loads."""
    _, inputs, outputs = weight.weight.shape
    # Folding takes memory for each step's result, so the bytes are transposed, not the floats.
    data, steps = (
        editor.add("Transpose", each, perm=(1, 2, 0))
        for each in (weight.data, _per_byte(editor, weight.scales, 8))
    )
    matrix = editor.add("Reshape", _decode(editor, data, steps, 8), editor.ints(-1, outputs))
    if inputs % weight.block:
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
