"""Make ops of another float type compute in fp32 between casts, so that recipes apply to them."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from narrowcast.graph.contrib import is_attention
from narrowcast.graph.editor import Editor
from narrowcast.graph.formulas import Formula
from narrowcast.graph.quantized import is_computed_once
from narrowcast.graph.types import schema_of, tensor_type
from narrowcast.graph.walk import SHAPE_READERS, is_op, made_by
from narrowcast.graph.weights import WeightFile, constant_of

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_LARGE_TABLE = 2**14


def widen(editor: Editor, weights: WeightFile) -> int:
    """Widen all of an fp16 model behind its own inputs and outputs."""
    nodes = (node for node in editor.model.graph.all_nodes() if not is_op(node, "Cast"))
    if all(tensor_type(value) != _HALF for node in nodes for value in node.inputs):
        return 0  # it only stores or rounds in fp16
    return _compute_in_fp32(editor, weights, _HALF, lambda node: True)


def narrow_products(editor: Editor, weights: WeightFile) -> int:
    """Narrow only the products and tables of an fp64 model. Other ops may need their digits."""

    def has_weight(node: ir.Node) -> bool:
        if is_op(node, "Gather"):
            table = constant_of(node.inputs[0])
            return table is not None and len(table.shape) == 2 and table.nbytes >= _LARGE_TABLE
        return is_op(node, "MatMul", "Gemm") and is_computed_once(node.inputs[1])

    return _compute_in_fp32(editor, weights, ir.DataType.DOUBLE, has_weight)


def _compute_in_fp32(
    editor: Editor, weights: WeightFile, dtype: ir.DataType, is_wanted: Callable[[ir.Node], bool]
) -> int:
    count = 0
    for node in list(editor.model.graph.all_nodes()):
        others = {index: v for index, v in enumerate(node.inputs) if v and tensor_type(v) == dtype}
        if not others or not is_wanted(node) or not _can_retype(node, editor.opset):
            continue
        editor.move_before(node)
        for index, value in others.items():
            node.replace_input_with(index, _as_fp32(editor, weights, value))
        for value in () if is_op(node, "Cast") else node.outputs:
            if value.name and tensor_type(value) == dtype:
                editor.insert_after(value, partial(editor.cast, dtype=dtype))
                value.type = ir.TensorType(_FLOAT)
        count += 1
    editor.finish()
    return count


def _can_retype(node: ir.Node, opset: int) -> bool:
    # GenAI hands a fused attention one buffer for the longest text, which casts would copy whole.
    keeps_cache = is_attention(node) and len(node.outputs) > 1
    is_typed = all(tensor_type(value) is not None for value in node.outputs if value.name)
    is_known = schema_of(node.op_type, node.domain, opset) is not None
    is_plain = not is_op(node, "If", "Loop", "Scan", *SHAPE_READERS)
    names_its_type = "dtype" in node.attributes
    return is_known and is_typed and is_plain and not keeps_cache and not names_its_type


def _as_fp32(editor: Editor, weights: WeightFile, value: ir.Value) -> ir.Value:
    cast = made_by(value, "Cast")
    if cast is not None and (source := cast.inputs[0]) and tensor_type(source) == _FLOAT:
        return source
    if (tensor := constant_of(value)) is None:
        return editor.derive(value, "widened", partial(editor.cast, value, _FLOAT))
    formula = Formula("Cast", (tensor,), (ir.AttrInt64("to", _FLOAT),))
    return editor.derive(value, "widened", lambda: editor.constant(formula.keep(weights)))
