"""Narrow an attention mask's huge negative values, which would take up a tensor's whole range."""

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.walk import is_op, readers
from narrowcast.graph.weights import constant_of, read

_HUGE, _NARROW = -1e3, -100
"""After a softmax, scores that lie so far below the others weigh nothing in either case."""
_CARRIERS = (
    *("Add", "Sum", "Mul", "Div", "Where", "Min", "Max", "Cast", "Concat"),
    *("Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
)


def narrow_masks(editor: Editor, sizes: Sizes) -> int:
    count = 0
    for value in list(editor.model.graph.initializers.values()):
        tensor = constant_of(value)
        if tensor is None or not tensor.dtype.is_floating_point() or not _reaches_softmax(value):
            continue
        if (is_huge := (numbers := read(tensor)) <= _HUGE).any():
            narrow = np.where(is_huge, numbers.dtype.type(_NARROW), numbers)
            editor.move_before(readers(value)[0])
            value.replace_all_uses_with(editor.constant(narrow, "mask"))
            count += 1
    return count


def _reaches_softmax(value: ir.Value) -> bool:
    nodes = readers(value)
    for node in nodes:
        if is_op(node, "Softmax", "LogSoftmax"):
            return True
        if is_op(node, *_CARRIERS):
            nodes += [later for later in readers(node.outputs[0]) if later not in nodes]
    return False
