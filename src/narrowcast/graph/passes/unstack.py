"""Store the pieces of a weight that is only ever read in pieces, as stacked experts are."""

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import inputs_of, is_op, name_of, readers, sole_reader
from narrowcast.graph.weights import INLINE_BYTES, Array, WeightFile, constant_of, read

_CUTS = ("Gather", "Slice")


def unstack_weights(editor: Editor, weights: WeightFile) -> int:
    count = 0
    for stored in list(editor.model.graph.initializers.values()):
        tensor = constant_of(stored)
        if tensor is None or tensor.nbytes < INLINE_BYTES or stored.is_graph_output():
            continue
        # A narrow stack is cut before its cast, so that its pieces stay narrow.
        cast = sole_reader(stored, "Cast")
        stack = stored if cast is None else cast.outputs[0]
        cuts = readers(stack)
        if stack.is_graph_output() or not cuts or not all(_is_cut(node, stack) for node in cuts):
            continue
        whole = read(tensor)
        pieces = [_piece(node, whole, editor.opset) for node in cuts]
        if len(cuts) < len(stack.uses()) or sum(p.size for _, p in pieces) > whole.size:
            continue  # the model would grow
        for value, piece in pieces:
            editor.move_before(editor.model.graph[0], stem=name_of(value))
            own = editor.constant(weights.add(piece), "weight")
            wide = None if cast is None else ir.DataType(cast.attributes["to"].as_int())
            value.replace_all_uses_with(own if wide is None else editor.cast(own, wide))
        count += 1
    editor.finish()
    return count


def _is_cut(node: ir.Node, stack: ir.Value) -> bool:
    return is_op(node, *_CUTS) and _has_constant_settings(node, stack)


def _has_constant_settings(node: ir.Node, source: ir.Value) -> bool:
    is_constant = all(constant_of(value) is not None for value in inputs_of(node)[1:])
    return node.inputs[0] is source and is_constant and not node.outputs[0].is_graph_output()


def _piece(node: ir.Node, array: Array, opset: int) -> tuple[ir.Value, Array]:
    """Evaluate a cut and any Squeeze after it. Return the last one's output, and its value."""
    settings = {name_of(v): read(t) for v in inputs_of(node)[1:] if (t := constant_of(v))}
    evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
    (piece,) = evaluator.run(None, {name_of(node.inputs[0]): array, **settings})
    squeeze = sole_reader(value := node.outputs[0], "Squeeze")
    if squeeze is not None and _has_constant_settings(squeeze, value):
        return _piece(squeeze, np.asarray(piece), opset)
    return value, np.asarray(piece)
