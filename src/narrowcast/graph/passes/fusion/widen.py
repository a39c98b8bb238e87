"""Make an fp16 model compute in fp32 behind its own inputs and outputs, so that recipes apply."""

from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.contrib import is_attention
from narrowcast.graph.editor import Editor
from narrowcast.graph.types import schema_of, tensor_type
from narrowcast.graph.walk import SHAPE_READERS, is_op, made_by
from narrowcast.graph.weights import WeightFile, constant_of, read

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen(editor: Editor, weights: WeightFile) -> int:
    count = 0
    for node in list(editor.model.graph.all_nodes()):
        halves = {index: v for index, v in enumerate(node.inputs) if v and tensor_type(v) == _HALF}
        if not halves or not _can_widen(node, editor.opset):
            continue
        editor.move_before(node)
        for index, value in halves.items():
            node.replace_input_with(index, _wide(editor, weights, value))
        for value in () if is_op(node, "Cast") else node.outputs:
            if value.name and tensor_type(value) == _HALF:
                editor.insert_after(value, partial(editor.cast, dtype=_HALF))
                value.type = ir.TensorType(_FLOAT)
        count += 1
    editor.finish()
    return count


def _can_widen(node: ir.Node, opset: int) -> bool:
    # GenAI hands a fused attention one buffer for the longest text, which casts would copy whole.
    keeps_cache = is_attention(node) and len(node.outputs) > 1
    is_typed = all(tensor_type(value) is not None for value in node.outputs if value.name)
    is_known = schema_of(node.op_type, node.domain, opset) is not None
    is_plain = not is_op(node, "If", "Loop", "Scan", *SHAPE_READERS)
    return is_known and is_typed and is_plain and not keeps_cache


def _wide(editor: Editor, weights: WeightFile, value: ir.Value) -> ir.Value:
    cast = made_by(value, "Cast")
    if cast is not None and (source := cast.inputs[0]) and tensor_type(source) == _FLOAT:
        return source
    if (tensor := constant_of(value)) is None:
        return editor.derive(value, "widened", partial(editor.cast, value, _FLOAT))
    return editor.derive(
        value, "widened", lambda: editor.constant(weights.add(read(tensor).astype(np.float32)))
    )
