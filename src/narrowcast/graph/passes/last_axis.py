"""Name a softmax's axis from the end, so that it survives a raise of the opset as one node."""

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.walk import int_attribute, is_op
from narrowcast.graph.weights import WeightFile


def softmax_on_last_axis(editor: Editor, weights: WeightFile) -> int:
    """On the way to opset 13, ONNX's converter would wrap the op in Flatten and Reshape where it
    cannot tell the rank. No runtime then recognises the attention around it."""
    found = [node for node in editor.nodes.values() if is_op(node, "Softmax", "LogSoftmax")]
    if editor.opset not in (11, 12) or not found:
        return 0
    sizes = Sizes(editor.model)
    last = [
        n for n in found if 0 <= int_attribute(n, "axis", 1) == len(sizes.dims(n.inputs[0])) - 1
    ]
    for node in last:
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
    return len(last)
