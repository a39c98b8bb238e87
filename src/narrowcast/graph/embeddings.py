"""Find the tables that a graph's inputs index, since their sizes bound what it can be fed."""

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import (
    input_at,
    int_attribute,
    is_op,
    made_by,
    name_of,
    other_input,
    readers,
)

_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Expand")
_MOST_STEPS = 12
"""Exporters compute positions, and add up embeddings, in fewer ops than this."""


def table_rows(graph: ir.Graph) -> dict[str, int]:
    """Return, for each input that indexes a table, the table's rows."""
    found = sorted(((rows, name) for name, rows, _ in _lookups(graph)), reverse=True)
    return {name: rows for rows, name in found}


def position_count(graph: ir.Graph) -> int | None:
    """Return the most tokens that the table of positions has room for, if there is such a table."""
    for _, _, value in _lookups(graph):
        for _ in range(_MOST_STEPS):
            step = next((node for node in readers(value) if is_op(node, "Add", "Mul")), None)
            if step is None or len(step.inputs) != 2:
                break
            added = made_by(other_input(step, value), "Gather")
            if added is not None and (rows := _rows(added)) is not None:
                first = _first_position(input_at(added, 1))
                if first is not None and 0 <= first < rows:
                    return rows - first
            value = step.outputs[0]
    return None


def _lookups(graph: ir.Graph) -> list[tuple[str, int, ir.Value]]:
    """List each lookup by an input: the input's name, the table's rows, and the result."""
    found = []
    for node in graph:
        if is_op(node, "Gather") and (rows := _rows(node)) is not None:
            index = input_at(node, 1)
            for _ in range(_MOST_STEPS):
                if (step := made_by(index, *_KEEP_VALUES)) is not None:
                    index = input_at(step, 0)
            if index is not None and index.is_graph_input() and not index.is_initializer():
                found.append((name_of(index), rows, node.outputs[0]))
    return found


def _rows(gather: ir.Node) -> int | None:
    table = _constant(input_at(gather, 0))
    if table is None or len(table.shape) != 2 or int_attribute(gather, "axis") != 0:
        return None
    return table.shape.numpy()[0]


def _first_position(value: ir.Value | None) -> int | None:
    """Return the first token's row, if the value counts tokens. RoBERTa's is 2, for instance."""
    offset = 0
    for _ in range(_MOST_STEPS):
        if name_of(value) == "position_ids":
            return offset
        if (stored := _numbers(value)) is not None:
            counts = len(stored) > 1 and (np.diff(stored) == 1).all()
            return offset + int(stored[0]) if counts else None
        node = made_by(value, *_KEEP_VALUES, "Slice", "Mul", "Add", "Sub", "Range", "CumSum")
        if node is None:
            return None
        if node.op_type == "CumSum":
            return offset + 1
        if node.op_type == "Range":
            return offset + _scalar(input_at(node, 0))
        if node.op_type in ("Add", "Sub"):
            offset += _scalar(input_at(node, 1)) * (1 if node.op_type == "Add" else -1)
        value = input_at(node, 0)
    return None


def _scalar(value: ir.Value | None) -> int:
    """What is computed, such as the length of a cache, counts as zero."""
    stored = _numbers(value)
    return int(stored[0]) if stored is not None and len(stored) == 1 else 0


def _numbers(value: ir.Value | None) -> np.ndarray | None:
    tensor = _constant(value)
    return tensor.numpy().ravel() if tensor is not None and tensor.dtype.is_integer() else None


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    if (node := made_by(value, "Constant")) is not None:
        stored = node.attributes.get("value")
        return stored.as_tensor() if stored and stored.type == ir.AttributeType.TENSOR else None
    return None if value is None else value.const_value
