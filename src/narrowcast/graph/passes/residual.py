"""Keep a residual Add apart from the layer norm after it, by writing it as Sum.

ONNX Runtime fuses the pair into SkipLayerNormalization, whose CPU kernel can be several times
slower than the two that it replaces. The search times both before it applies this.
"""

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import inputs_of, is_op, readers
from narrowcast.graph.weights import constant_of

_FIRST_BROADCASTING_SUM = 8


def residual_adds(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if _is_residual(node)]


def separate_residuals(editor: Editor) -> int:
    if editor.opset < _FIRST_BROADCASTING_SUM:
        return 0
    nodes = residual_adds(editor.model)
    for node in nodes:
        node.op_type = "Sum"
    return len(nodes)


def _is_residual(node: ir.Node) -> bool:
    if not is_op(node, "Add") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    following = {reader.op_type for reader in readers(node.outputs[0])}
    normalised = "LayerNormalization" in following or {"ReduceMean", "Sub"} <= following
    return normalised and all(constant_of(value) is None for value in inputs_of(node))
