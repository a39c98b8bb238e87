"""Refuse graphs that no runtime could run, and nothing else.

`onnx.checker` is too strict for this: it rejects unsorted nodes, outputs without a shape and
contrib ops in the default domain, all of which ONNX Runtime accepts.
"""

import onnx_ir as ir

from narrowcast.errors import ModelError
from narrowcast.graph.walk import inputs_of

_ENDLESS = 10**9  # trips


def check_structure(model: ir.Model, name: str) -> None:
    """Raise `ModelError` for a broken graph, and put the nodes of a sound one in order."""
    fault = _opset_fault(model) or _interface_fault(model.graph) or _wiring_fault(model.graph)
    fault = fault or _loop_fault(model)
    if fault is None:
        try:
            model.graph.sort()
        except ValueError:
            fault = "its nodes form a cycle"
    if fault is not None:
        raise ModelError(f"{name} is not a valid ONNX model: {fault}; export it again")


def _opset_fault(model: ir.Model) -> str | None:
    if not model.opset_imports:
        return "it names no opset, so the file may be truncated"
    return None


def _interface_fault(graph: ir.Graph) -> str | None:
    if not graph.outputs:
        return "its graph has no outputs"
    for value in graph.inputs:
        if value.type is None and value.const_value is None:
            return f'input "{value.name}" has no type'
    for value in graph.outputs:
        if not _has_source(value):
            return f'no node computes output "{value.name}"'
    return None


def _wiring_fault(graph: ir.Graph) -> str | None:
    for node in graph.all_nodes():
        for value in node.inputs:
            if value is not None and not _has_source(value):
                return f'a {node.op_type} node reads "{value.name}", which nothing defines'
    return None


def _loop_fault(model: ir.Model) -> str | None:
    """ONNX Runtime stops a run between nodes, so never in a body that it has folded to none."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for loop in (node for node in graph.all_nodes() if node.op_type == "Loop" and node.inputs):
            bodies = [a.value for a in loop.attributes.values() if isinstance(a.value, ir.Graph)]
            if not all(map(_computes, bodies)) and _is_unbounded(loop.inputs[0]):
                return "it has a Loop that computes nothing and never ends"
    return None


def _computes(body: ir.Graph) -> bool:
    """Return whether a node is random, or reads a value that the body's constants do not give."""
    nodes = set(body.all_nodes())
    given = (value for node in nodes for value in inputs_of(node) if value.producer() not in nodes)
    is_random = any(node.op_type.startswith("Random") for node in nodes)
    return is_random or any(_constant(value) is None for value in given)


def _is_unbounded(trips: ir.Value | None) -> bool:
    if trips is None or (count := _constant(trips)) is None:
        return trips is None
    return count.dtype == ir.DataType.INT64 and bool((count.numpy() > _ENDLESS).any())


def _constant(value: ir.Value) -> ir.TensorProtocol | None:
    try:
        return ir.convenience.get_const_tensor(value)
    except ValueError:  # a malformed Constant, which ONNX Runtime will name
        return None


def _has_source(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()
