"""Find the computed numbers that become an output's length, such as a voice's durations."""

import onnx_ir as ir

from narrowcast.graph.paths import Flow
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import SHAPE_READERS, bodies_of, inputs_of, is_op, made_by

_SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Loop"), slice(0, 1)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Tile", "TopK"), slice(1, 2)),
    **dict.fromkeys(("Resize", "Slice", "Split", "SplitToSequence", "Upsample"), slice(1, None)),
    "Range": slice(None),
}
"""The values of these inputs set the shape of an op's result."""


def length_formulas(graph: ir.Graph, output: ir.Value) -> list[list[ir.Node]]:
    """Return, for each float that is rounded to a size of the output, the nodes that compute it.

    Counting what passes a threshold, as a detector does, is no such rounding.
    """
    flow, batch = Flow(graph), {value.shape[0] for value in graph.inputs if value.shape}
    formulas: list[list[ir.Node]] = []

    def behind_shape(value: ir.Value) -> list[tuple[ir.Value, bool]]:
        if (node := value.producer()) is None or _is_settled(value, batch):
            return []
        sizes = node.inputs[_SIZE_INPUTS.get(node.op_type, slice(0))]
        shaped = [*inputs_of(node), *(v for body in bodies_of(node) for v in body.outputs)]
        return [*((v, False) for v in shaped), *((v, True) for v in sizes if v is not None)]

    def behind_size(value: ir.Value) -> list[tuple[ir.Value, bool]]:
        if (reader := made_by(value, *SHAPE_READERS)) is not None:
            return [(each, False) for each in inputs_of(reader)]
        if _is_float(value):
            formulas.append(nodes := flow.leading_to(value))
            return [(node.outputs[0], True) for node in nodes if is_op(node, *SHAPE_READERS)]
        if tensor_type(value) == ir.DataType.BOOL:
            return []
        rounds = made_by(value, "Cast", "CastLike") is not None
        return [(each, True) for each in flow.sources(value) if rounds or not _is_float(each)]

    # Each entry is a value, and whether its content is a size. Otherwise only its shape matters.
    waiting = [(output, False)]
    seen = set(waiting)
    while waiting:
        value, is_size = waiting.pop()
        found = set((behind_size if is_size else behind_shape)(value)) - seen
        seen |= found
        waiting += found
    return formulas


def _is_float(value: ir.Value) -> bool:
    return (dtype := tensor_type(value)) is not None and dtype.is_floating_point()


def _is_settled(value: ir.Value, batch: set[int | ir.SymbolicDim]) -> bool:
    """Return whether only the batch axis is free. Exporters reuse other axes' names carelessly."""
    if tensor_type(value) is None or value.shape is None:
        return False
    return all(
        dim >= 0 if isinstance(dim, int) else axis == 0 and dim.value and dim in batch
        for axis, dim in enumerate(value.shape)
    )
