"""Look up and infer the element types and shapes of a model's values."""

import functools
import logging
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from narrowcast.graph.contrib import contrib_schema
from narrowcast.graph.walk import all_values

logger = logging.getLogger("narrowcast")


@functools.cache
def schema_of(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return contrib_schema(op_type, domain)


def type_variables(node: ir.Node, schema: onnx.defs.OpSchema) -> tuple[list[str], list[str]]:
    """Return the schema's type name, such as "T" or "tensor(float)", per input and output."""

    def spread(formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[str]:
        if not formals:
            return [""] * count
        chosen = [formals[min(index, len(formals) - 1)] for index in range(count)]
        return [formal.type_str if formal.is_homogeneous else "" for formal in chosen]

    return spread(schema.inputs, len(node.inputs)), spread(schema.outputs, len(node.outputs))


def tensor_type(value: ir.Value | None) -> ir.DataType | None:
    """Return a plain tensor's element type, or None for a sequence, optional or unknown."""
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None


def infer_types(model: ir.Model) -> None:
    """Infer missing types and shapes, and leave the declared inputs and outputs as they are."""
    try:
        proto = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        logger.info("shape inference stopped, so types come from the schemas alone: %s", error)
    else:
        inferred = {value.name: value for value in all_values(ir.from_proto(proto))}
        for node in model.graph.all_nodes():
            for value in node.outputs:
                known = inferred.get(value.name)
                if known is None or (value.is_graph_output() and value.graph is model.graph):
                    continue
                value.type = value.type or known.type
                if value.shape is None and known.shape is not None:
                    value.shape = _without_invented_names(known.shape)
    for node in model.graph.all_nodes():
        _unify(node, model.opset_imports.get(node.domain, 0))


def _without_invented_names(shape: ir.Shape) -> ir.Shape:
    return ir.Shape([None if str(dim).startswith("unk__") else dim for dim in shape])


def _unify(node: ir.Node, opset: int) -> None:
    """Copy types between values that share a type variable, where ONNX's inference stopped."""
    values = [*node.inputs, *node.outputs]
    schema = schema_of(node.op_type, node.domain, opset)
    if schema is None or all(value is None or value.type is not None for value in values):
        return
    inputs, outputs = type_variables(node, schema)
    slots = [(name, value) for name, value in zip(inputs + outputs, values, strict=True) if name]
    known = {name: dtype for name, value in slots if (dtype := tensor_type(value)) is not None}
    for name, value in slots:
        if value is not None and value.name and value.type is None and name in known:
            value.type = ir.TensorType(known[name])
