"""Refuse graphs that no runtime could run, and nothing else.

`onnx.checker` is too strict for this: it rejects unsorted nodes, outputs without a shape and
contrib ops in the default domain, all of which ONNX Runtime accepts.
"""

import onnx_ir as ir

from narrowcast.errors import ModelError


def check_structure(model: ir.Model, name: str) -> None:
    """Raise `ModelError` for a broken graph, and put the nodes of a sound one in order."""
    fault = _opset_fault(model) or _interface_fault(model.graph) or _wiring_fault(model.graph)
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


def _has_source(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()
