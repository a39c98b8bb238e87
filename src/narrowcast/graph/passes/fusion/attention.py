"""Fuse attention into MultiHeadAttention, with the model's own mask as its bias.

The mask is computed once for all layers, so padding on either side, sliding windows and relative
positions all stay right. Query heads that share a key head become extra rows of that head. This
reads the cache once per group, and is faster on a CPU than GroupQueryAttention, which also refuses
a batch that adds several tokens to a cache.
"""

import functools

import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.fusion.attention_match import Attention, match_attention
from narrowcast.graph.passes.fusion.layout import merge_heads, read_sizes, reshape, split_heads
from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.walk import is_op, made_by

_FLOOR = -1e30
"""Masks are raised to this, since a kernel makes NaN of a row that is all −inf."""


def fuse_attention(editor: Editor, sizes: Sizes) -> int:
    count = 0
    for softmax in [node for node in editor.model.graph.all_nodes() if is_op(node, "Softmax")]:
        if (found := match_attention(softmax, sizes, editor.opset)) is not None:
            _write(editor, sizes, found)
            count += 1
    return count


def _write(editor: Editor, sizes: Sizes, found: Attention) -> None:
    (_, heads, _, size), groups = sizes.dims(found.query), sizes.dims(found.value)[1]
    copies, width = heads // groups, groups * size
    editor.move_before(found.parts[1])
    query = merge_heads(editor, found.query, heads * size)
    key, value = editor.add("Transpose", found.key, perm=found.key_order), found.value
    if made_by(value, "Transpose") and len(value.uses()) == 1 and not value.is_graph_output():
        key, value = merge_heads(editor, key, width), merge_heads(editor, value, width)
    bias = rows = _bias(editor, sizes, found, query) if found.masks else None
    if copies > 1:
        query = reshape(editor, query, 0, 0, groups, copies, size)
        query = reshape(editor, editor.add("Transpose", query, perm=(0, 3, 1, 2, 4)), 0, -1, width)
        rows = bias and editor.add("Tile", bias, editor.ints(1, 1, copies, 1))
    inputs = [query, key, value, *([None, None, rows] if rows else [])]
    result = editor.add(
        "MultiHeadAttention", *inputs, domain=CONTRIB, num_heads=groups, scale=found.scale
    )
    editor.absorb(found.parts, result)
    if copies > 1:
        result = reshape(editor, result, 0, copies, -1, groups, size)
        result = editor.add("Transpose", result, perm=(0, 2, 3, 1, 4))
        result = reshape(editor, result, 0, 0, heads * size)
    if bias and found.zeroes_hidden_rows:
        result = editor.add("Mul", result, _sees_a_key(editor, bias))
    editor.replace(found.result, split_heads(editor, result, heads, size))


def _bias(editor: Editor, sizes: Sizes, found: Attention, query: ir.Value) -> ir.Value:
    """Add the masks up as [batch or 1, heads or 1, queries, keys]."""
    terms = [
        editor.add("Max", mask, editor.scalar(_FLOOR))
        if fill is None
        else editor.add("Where", mask, editor.scalar(0), editor.scalar(max(fill, _FLOOR)))
        for mask, fill in found.masks
    ]
    bias = functools.reduce(functools.partial(editor.add, "Add"), terms)
    if len(dims := sizes.dims(bias)) == 4 and dims[2] == sizes.dims(query)[1]:
        return bias
    shape = editor.ints(1, 1), read_sizes(editor, query, 1), editor.ints(1)
    return editor.add("Expand", bias, editor.add("Concat", *shape, axis=0))


def _sees_a_key(editor: Editor, bias: ir.Value) -> ir.Value:
    """Return [batch or 1, queries, 1], with ones for the queries that may see any key."""
    if editor.opset < 18:
        highest = editor.add("ReduceMax", bias, axes=[3])
    else:
        highest = editor.add("ReduceMax", bias, editor.ints(3))
    sees = editor.add("Greater", highest, editor.scalar(_FLOOR))
    return reshape(editor, editor.cast(sees, ir.DataType.FLOAT), 0, -1, 1)
