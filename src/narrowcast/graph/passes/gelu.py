"""Fuse GELU written out with Erf. ONNX Runtime's own fusion misses some orders of its factors."""

import math

import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import inputs_of, is_op, made_by, other_input, sole_reader
from narrowcast.graph.weights import scalar_of


def fuse_gelu(editor: Editor) -> int:
    count = 0
    for erf in [node for node in editor.nodes.values() if is_op(node, "Erf")]:
        if (found := _match(erf)) is not None:
            source, last = found
            editor.move_before(last)
            editor.replace(last.outputs[0], editor.add("Gelu", source, domain=CONTRIB))
            count += 1
    return count


def _match(erf: ir.Node) -> tuple[ir.Value, ir.Node] | None:
    """Match x · ½ · (1 + erf(x / √2)) around `erf`, and return x and the last node."""
    source = _scaled(erf.inputs[0], math.sqrt(0.5))
    plus_one = sole_reader(erf.outputs[0], "Add")
    if source is None or source.dtype != ir.DataType.FLOAT or plus_one is None:
        return None
    first = sole_reader(plus_one.outputs[0], "Mul")
    if first is None or scalar_of(other_input(plus_one, erf.outputs[0])) != 1:
        return None
    factor = other_input(first, plus_one.outputs[0])
    if _scaled(factor, 0.5) is source:
        return source, first
    second = sole_reader(first.outputs[0], "Mul")
    if second is None:
        return None
    factors = [factor, other_input(second, first.outputs[0])]
    complete = any(f is source for f in factors) and any(scalar_of(f) == 0.5 for f in factors)
    return (source, second) if complete else None


def _scaled(value: ir.Value | None, factor: float) -> ir.Value | None:
    """Return x if `value` is x times `factor`, and otherwise None."""
    if (node := made_by(value, "Mul", "Div")) is None:
        return None
    left, right = inputs_of(node)
    if node.op_type == "Div":
        candidates, factor = [(left, right)], 1 / factor
    else:
        candidates = [(left, right), (right, left)]
    for source, constant in candidates:
        if math.isclose(scalar_of(constant) or 0, factor, rel_tol=1e-6):
            return source
    return None
