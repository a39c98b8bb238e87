"""Fold shape arithmetic, compute equal values once, and drop the nodes that change nothing."""

import math
from collections.abc import Hashable

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.fusion.sizes import Sizes, operation_of
from narrowcast.graph.walk import is_op, made_by, other_input
from narrowcast.graph.weights import scalar_of


def simplify(editor: Editor, sizes: Sizes) -> int:
    """Return the number of nodes that were removed."""
    before = _count_nodes(editor.model)
    _simplify_graph(editor, sizes, editor.model.graph, {})
    return before - _count_nodes(editor.finish())


def _count_nodes(model: ir.Model) -> int:
    return sum(1 for _ in model.graph.all_nodes())


def _simplify_graph(
    editor: Editor, sizes: Sizes, graph: ir.Graph, known: dict[Hashable, ir.Value]
) -> None:
    for node in list(graph):
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                _simplify_graph(editor, sizes, attribute.as_graph(), dict(known))
        if len(node.outputs) != 1 or operation_of(node) is None:
            continue
        editor.move_before(node)
        _unstack_transpose(sizes, node)
        if is_op(node, "Transpose"):
            _join_transposes(node)
        elif is_op(node, "Reshape"):
            _fix_shape(editor, sizes, node)
        result = node.outputs[0]
        equal = _equal_value(editor, sizes, node, known)
        if equal is result:
            continue
        if not result.is_graph_output():
            result.replace_all_uses_with(equal)
        elif equal.producer() and equal.graph is graph and not equal.is_graph_output():
            editor.replace(result, equal)


def _equal_value(
    editor: Editor, sizes: Sizes, node: ir.Node, known: dict[Hashable, ir.Value]
) -> ir.Value:
    """Return the earliest value that equals the node's result, which may be the result itself."""
    result = node.outputs[0]
    fact = sizes.fact(result)
    if (array := fact.array()) is not None:
        return editor.once(fact, lambda: editor.constant(array))
    if (source := _passed_on(sizes, node)) is not None:
        return source
    if fact.content is not None:
        return known.setdefault(fact, result)
    inputs = (v if sizes.fact(v).content is None else sizes.fact(v) for v in node.inputs)
    return known.setdefault((operation_of(node), *inputs), result)


def _passed_on(sizes: Sizes, node: ir.Node) -> ir.Value | None:
    """Return the input that a node hands on unchanged, if there is one."""
    made = sizes.fact(node.outputs[0])
    if node.domain or not node.inputs or made.dtype is None or made.dims is None:
        return None
    source = node.inputs[0]
    if node.op_type == "Mul":
        one = next((value for value in node.inputs if value and scalar_of(value) == 1), None)
        source = one and other_input(node, one)
    elif node.op_type == "Transpose":
        order = list(node.attributes.get_ints("perm", (1, 0)))
        source = source if order == sorted(order) else None
    elif node.op_type == "Where":
        source = _needless_guard(node)
    elif node.op_type == "Slice":
        steps = [sizes.fact(value).content for value in node.inputs[4:]]
        source = source if steps in ([], [(1,)]) else None
    elif node.op_type not in ("Cast", "Expand", "Identity", "Reshape"):
        return None
    return source if sizes.fact(source)[:2] == made[:2] else None


def _unstack_transpose(sizes: Sizes, node: ir.Node) -> None:
    """PyTorch swaps two last axes between Reshapes that join and part the others. Skip those."""
    swap = made_by(node.inputs[0], "Transpose") if is_op(node, "Reshape") else None
    stack = swap and made_by(swap.inputs[0], "Reshape")
    if not swap or not stack or list(swap.attributes.get_ints("perm", ())) != [0, 2, 1]:
        return
    given, stacked = sizes.dims(stack.inputs[0]), sizes.dims(stack.outputs[0])
    if given[-2:] == stacked[-2:] and sizes.dims(node.outputs[0]) == (*given[:-2], *given[:-3:-1]):
        *leading, rows, columns = range(len(given))
        node.op_type = "Transpose"
        node.attributes.clear()
        node.attributes["perm"] = ir.AttrInt64s("perm", [*leading, columns, rows])
        node.resize_inputs(1)
        node.replace_input_with(0, stack.inputs[0])


def _needless_guard(node: ir.Node) -> ir.Value | None:
    """Return w for Where(IsNaN(w), 0, w) if w is a Softmax whose mask is finite, and so is w."""
    test, _, weights = node.inputs
    softmax, check = made_by(weights, "Softmax"), made_by(test, "IsNaN")
    total = softmax and made_by(softmax.inputs[0], "Add")
    if not total or not check or check.inputs[0] is not weights:
        return None
    scores, mask = made_by(total.inputs[0], "MatMul"), made_by(total.inputs[1], "Where")
    fills = [scalar_of(value) for value in mask.inputs[1:]] if scores and mask else [None]
    return weights if all(fill is not None and math.isfinite(fill) for fill in fills) else None


def _join_transposes(node: ir.Node) -> None:
    first = made_by(node.inputs[0], "Transpose")
    if first is not None and "perm" in first.attributes and "perm" in node.attributes:
        inner, outer = (each.attributes["perm"].as_ints() for each in (first, node))
        node.attributes["perm"] = ir.AttrInt64s("perm", [inner[axis] for axis in outer])
        node.replace_input_with(0, first.inputs[0])


def _fix_shape(editor: Editor, sizes: Sizes, node: ir.Node) -> None:
    """Give a Reshape a constant shape if one will do, and then skip a Reshape before it."""
    wanted, first = sizes.fact(node.outputs[0]).dims, made_by(node.inputs[0], "Reshape")
    if not wanted or 0 in wanted:
        return
    for source in [*(first.inputs[:1] if first else ()), node.inputs[0]]:
        own = dict(enumerate(sizes.dims(source)))
        shape = [
            size if isinstance(size, int) else 0 if size == own.get(axis) else -1
            for axis, size in enumerate(wanted)
        ]
        if shape.count(-1) <= 1:
            node.replace_input_with(0, source)
            node.replace_input_with(1, editor.ints(*shape))
            node.attributes.pop("allowzero", None)
            return
