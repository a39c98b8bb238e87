"""Write RMSNorm's x · (1 / √v) as x / √v, the only form that ONNX Runtime fuses."""

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import is_op, made_by, other_input, sole_reader
from narrowcast.graph.weights import scalar_of


def expose_rms_norm(editor: Editor) -> int:
    count = 0
    for root in [node for node in editor.nodes.values() if is_op(node, "Sqrt")]:
        deviation = root.outputs[0]
        inverse = sole_reader(deviation, "Reciprocal", "Div")
        if inverse is None or deviation.dtype != ir.DataType.FLOAT:
            continue
        if inverse.op_type == "Div" and scalar_of(inverse.inputs[0]) != 1:
            continue
        product = sole_reader(inverse.outputs[0], "Mul")
        if product is None or made_by(root.inputs[0], "Add") is None:
            continue
        editor.move_before(product)
        quotient = editor.add("Div", other_input(product, inverse.outputs[0]), deviation)
        editor.replace(product.outputs[0], quotient)
        editor.succeed(product, quotient)
        count += 1
    return count
