"""Let MultiHeadAttention append to its own cache, so that it reads each head while it is warm."""

import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.fusion.layout import merge_heads
from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.walk import input_at, int_attribute, made_by

_PAST_KEY = 6


def fuse_cache(editor: Editor, sizes: Sizes) -> int:
    count = 0
    for node in list(editor.model.graph.all_nodes()):
        is_attention = (node.domain, node.op_type) == (CONTRIB, "MultiHeadAttention")
        if not is_attention or len(node.outputs) > 1 or len(node.inputs) > _PAST_KEY:
            continue
        joins = [join for index in (1, 2) if (join := _append(input_at(node, index), node, sizes))]
        if len(joins) < 2:
            continue
        editor.move_before(node)
        node.resize_inputs(_PAST_KEY + 2)
        node.resize_outputs(3)
        for index, join in enumerate(joins):
            (past, new), present = join.inputs, node.outputs[1 + index]
            _, heads, _, size = sizes.dims(new)
            node.replace_input_with(1 + index, merge_heads(editor, new, heads * size))
            node.replace_input_with(_PAST_KEY + index, past)
            editor.replace(join.outputs[0], present)
        count += 1
    return count


def _append(present: ir.Value | None, attention: ir.Node, sizes: Sizes) -> ir.Node | None:
    """Return the Concat that adds new tokens to a cache that only `attention` reads."""
    join = made_by(present, "Concat")
    if present is None or join is None or len(join.inputs) != 2 or len(present.uses()) > 1:
        return None
    dims = sizes.dims(join.inputs[1])
    fits = len(dims) == 4 and all(isinstance(size, int) for size in dims[1::2])
    along_length = int_attribute(join, "axis") in (2, -2)
    return join if fits and along_length and join.graph is attention.graph else None
