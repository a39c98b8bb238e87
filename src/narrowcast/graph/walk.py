"""Answer small questions about a graph's nodes and values."""

from collections.abc import Iterator

import onnx_ir as ir

SHAPE_READERS = frozenset({"Shape", "Size"})
_RANDOM = (
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
)


def name_of(named: ir.Value | ir.Node | None) -> str:
    """Return the name of a node or value, or an empty string for an omitted input."""
    return "" if named is None else named.name or ""


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the value's producer, if it is a standard op of one of these types."""
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def int_attribute(node: ir.Node, name: str, default: int = 0) -> int:
    return node.attributes[name].as_int() if name in node.attributes else default


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def readers(value: ir.Value) -> list[ir.Node]:
    """Return a node for each use of the value, except uses that read only its shape."""
    return [use.node for use in value.uses() if not is_op(use.node, *SHAPE_READERS)]


def sole_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the value's only consumer, if it has one of these types and is in the same graph."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = next(iter(uses)).node
    return node if is_op(node, *op_types) and node.graph is value.graph else None


def other_input(node: ir.Node, value: ir.Value) -> ir.Value | None:
    """Return the operand of a binary node that is not `value`."""
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """Return the node's subgraphs, in an order that does not depend on how the file lists them."""
    attributes = (node.attributes[name] for name in sorted(node.attributes))
    return [each.as_graph() for each in attributes if each.type == ir.AttributeType.GRAPH]


def is_random(node: ir.Node) -> bool:
    """Return whether the node may draw random numbers, as Dropout does in training mode."""
    if is_op(node, "Dropout") and (training := input_at(node, 2)) is not None:
        mode = None if training.is_graph_input() else ir.convenience.get_const_tensor(training)
        return mode is None or bool(mode.numpy().any())
    return is_op(node, *_RANDOM)


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from (value for value in graph.initializers.values() if not value.is_graph_input())
        for node in graph:
            yield from node.outputs


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)
