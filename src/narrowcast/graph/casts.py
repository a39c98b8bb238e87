"""Tidy the conversions that lowering leaves between half precision and fp32."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.rounding import HALVES
from narrowcast.graph.walk import SHAPE_READERS, is_op, made_by, readers, sole_reader

_FLOAT = ir.DataType.FLOAT


def merge_casts(editor: Editor) -> None:
    """Skip fp32 between two casts, where one of them is to or from half precision."""
    casts: dict[tuple[ir.Value | None, ir.DataType], ir.Value] = {}
    for node in list(editor.model.graph.all_nodes()):
        first = made_by(node.inputs[0], "Cast") if node.inputs else None
        source = None if first is None else first.inputs[0]
        if first is not None and source is not None and _target(first) == _FLOAT:
            widened = source.dtype in HALVES
            narrowed = is_op(node, "Cast") and _target(node) in HALVES
            if (widened and is_op(node, "Cast", *SHAPE_READERS)) or (narrowed and source.dtype):
                node.replace_input_with(0, source)
        if is_op(node, "Cast") and not node.outputs[0].is_graph_output():
            _reuse(node, casts)


def guard_layer_norms(editor: Editor) -> None:
    """Keep ONNX Runtime from fusing a written-out layer norm whose input and scale differ in type.

    Its fusion swallows the casts. The result does not load from opset 17 on, and before that
    WebGPU has no shader for it. A Concat of one tensor ends the pattern on every provider.
    """
    for divide in [node for node in editor.model.graph.all_nodes() if is_op(node, "Div")]:
        centre, result = made_by(_before_cast(divide.inputs[0]), "Sub"), divide.outputs[0]
        if centre is None or not made_by(_before_cast(centre.inputs[1]), "ReduceMean"):
            continue
        source, cast = centre.inputs[0], sole_reader(result, "Cast")
        entering, leaving = _before_cast(source), result if cast is None else cast.outputs[0]
        if source and entering and (entering.dtype in HALVES) != (leaving.dtype in HALVES):
            # After a cast at the input, the rest can still fuse in one type.
            cut = result if entering is source else source
            editor.insert_after(cut, lambda value: editor.add("Concat", value, axis=0))


def lower_interfaces(
    graphs: Iterable[ir.Graph], links: Mapping[str, str], declared: Callable[[ir.Value], str]
) -> list[str]:
    """Drop casts at inputs and outputs if no value changes, and return their declared names.

    `links` maps an input to the output that is fed to it. Both are lowered, or neither is.
    """
    edges = [(g, value, _half_at(value)) for g in graphs for value in (*g.inputs, *g.outputs)]
    types: dict[str, set[ir.DataType | None]] = defaultdict(set)
    for _, value, dtype in edges:
        types[declared(value)].add(dtype)
    kept = {name for a, b in links.items() if len(types[a] | types[b]) > 1 for name in (a, b)}
    lowered = []
    for graph, value, dtype in edges:
        if dtype is None or declared(value) in kept:
            continue
        lowered.append(declared(value))
        if (source := _before_cast(value)) is not None and source is not value:
            source.name, value.name, source.shape = value.name, source.name, value.shape
            graph.outputs[graph.outputs.index(value)] = source
        else:
            value.type = ir.TensorType(dtype)
            for cast in readers(value):
                cast.outputs[0].replace_all_uses_with(value)
    return lowered


def _half_at(edge: ir.Value) -> ir.DataType | None:
    """Return the half type that a graph's input is only cast to, or its output is cast from."""
    if edge.dtype != _FLOAT or edge.is_initializer():
        return None
    if edge.is_graph_input():
        casts = readers(edge)
        targets = {_target(node) if is_op(node, "Cast") else None for node in casts}
        is_alone = len(targets) == 1 and not _given_out(edge)
        dtype = targets.pop() if is_alone else None
    else:
        source = _before_cast(edge)
        origin = _before_cast(source)
        if source is None or origin is None or origin.producer() is None:
            return None
        dtype = source.dtype if _given_out(source) == 1 else None
    return dtype if dtype in HALVES else None


def _given_out(value: ir.Value) -> int:
    """Count the graph outputs that are this value or a cast of it."""
    casts = [node.outputs[0] for node in readers(value) if is_op(node, "Cast")]
    return sum(each.is_graph_output() for each in (value, *casts))


def _before_cast(value: ir.Value | None) -> ir.Value | None:
    cast = made_by(value, "Cast")
    return value if cast is None else cast.inputs[0]


def _target(cast: ir.Node) -> ir.DataType:
    return ir.DataType(cast.attributes["to"].as_int())


def _reuse(cast: ir.Node, casts: dict[tuple[ir.Value | None, ir.DataType], ir.Value]) -> None:
    source, result, dtype = cast.inputs[0], cast.outputs[0], _target(cast)
    if source is not None and source.dtype == dtype and dtype in HALVES:
        result.replace_all_uses_with(source)
    elif source is not None and (dtype in HALVES or source.dtype in HALVES):
        earlier = casts.get((source, dtype))
        if earlier is not None:
            result.replace_all_uses_with(earlier)
        elif cast.graph is source.graph:  # only then can every later reader see it
            casts[source, dtype] = result
