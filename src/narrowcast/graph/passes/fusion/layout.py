"""Move between a projection's [batch, length, width] and [batch, heads, length, size]."""

import onnx_ir as ir

from narrowcast.graph.editor import Editor

_SWAP = (0, 2, 1, 3)


def merge_heads(editor: Editor, value: ir.Value | None, width: int) -> ir.Value:
    return reshape(editor, editor.add("Transpose", value, perm=_SWAP), 0, 0, width)


def split_heads(editor: Editor, value: ir.Value, heads: int, size: int) -> ir.Value:
    return editor.add("Transpose", reshape(editor, value, 0, 0, heads, size), perm=_SWAP)


def reshape(editor: Editor, value: ir.Value, *shape: int) -> ir.Value:
    return editor.add("Reshape", value, editor.ints(*shape))


def read_sizes(editor: Editor, value: ir.Value | None, *axes: int) -> ir.Value:
    return editor.add("Gather", editor.add("Shape", value), editor.ints(*axes))
