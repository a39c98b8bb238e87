"""Fuse a residual sum and the RMSNorm after it into SkipSimplifiedLayerNormalization.

ONNX Runtime fuses a norm without a sum by itself, into an op that ONNX's checker would refuse.
"""

from itertools import pairwise

import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.walk import input_at, int_attribute, is_op, made_by, other_input, sole_reader
from narrowcast.graph.weights import constant_of, scalar_of


def fuse_residual_norms(editor: Editor, sizes: Sizes) -> int:
    count = 0
    for mean in [node for node in editor.model.graph.all_nodes() if is_op(node, "ReduceMean")]:
        if (found := _match(mean, sizes)) is None:
            continue
        parts, gain, epsilon = found
        editor.move_before(total := parts[0])
        normalised, *unused, passed_on = editor.add_node(
            "SkipSimplifiedLayerNormalization",
            [*total.inputs, gain],
            {"epsilon": epsilon},
            domain=CONTRIB,
            outputs=4,
        ).outputs
        for value in unused:
            value.name = ""
        editor.absorb(parts[::-1], normalised)
        editor.replace(parts[-1].outputs[0], normalised)
        editor.replace(total.outputs[0], passed_on)
        count += 1
    return count


def _match(mean: ir.Node, sizes: Sizes) -> tuple[list[ir.Node], ir.Value, float] | None:
    """Match gain · x / √(mean(x²) + ε) with x = a + b, and return its nodes, the gain and ε."""
    square = made_by(mean.inputs[0], "Pow")
    if square is None or scalar_of(square.inputs[1]) != 2:
        return None
    total = made_by(source := square.inputs[0], "Add")
    dims = sizes.dims(source)
    if total is None or len(dims) != 3 or any(sizes.dims(v) != dims for v in total.inputs):
        return None
    axes = mean.attributes.get_ints("axes") or sizes.fact(input_at(mean, 1)).content or ()
    if tuple(axes) not in ((-1,), (2,)) or not int_attribute(mean, "keepdims", 1):
        return None
    parts = [total, square, mean]
    while len(parts) < 8 and (
        node := sole_reader(parts[-1].outputs[0], "Add", "Sqrt", "Reciprocal", "Div", "Mul")
    ):
        parts.append(node)
    operands = [
        (node.op_type, other_input(node, before.outputs[0]) if len(node.inputs) > 1 else None)
        for before, node in pairwise(parts[2:])
    ]
    match operands:
        case [("Add", epsilon), ("Sqrt", _), ("Reciprocal", _), ("Mul", scaled), ("Mul", gain)]:
            pass
        case [("Add", epsilon), ("Sqrt", _), ("Div", one), ("Mul", scaled), ("Mul", gain)] if (
            scalar_of(one) == 1 and parts[5].inputs[0] is one
        ):
            pass
        case [("Add", epsilon), ("Sqrt", _), ("Div", _), ("Mul", gain), *_]:
            parts, scaled = parts[:7], parts[5].inputs[0]
        case _:
            return None
    tensor, number = constant_of(gain), scalar_of(epsilon)
    if gain is None or tensor is None or number is None or scaled is not source:
        return None
    fits = tensor.dtype == ir.DataType.FLOAT and tensor.shape.numpy() == dims[2:]
    return (parts, gain, number) if fits else None
