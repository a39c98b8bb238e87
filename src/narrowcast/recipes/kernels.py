"""Tell from a target's table of kernels which element types an op can have there."""

import onnx_ir as ir

from narrowcast.graph.types import schema_of, tensor_type, type_variables
from narrowcast.targets.base import Target

_FLOATS = {
    ir.DataType.FLOAT: "float",
    ir.DataType.FLOAT16: "float16",
    ir.DataType.BFLOAT16: "bfloat16",
}


def has_kernel(
    target: Target, op_type: str, opset: int, dtype: ir.DataType, domain: str = ""
) -> bool:
    """Return whether both ONNX and the target's kernel table allow an op to give this type."""
    schema = schema_of(op_type, domain, opset)
    if schema is None or schema.deprecated:
        return False
    variable, listed = schema.outputs[0].type_str, target.kernel_types
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    if f"tensor({_FLOATS[dtype]})" not in allowed.get(variable, ()):
        return False
    name = f"{domain}.{op_type}" if domain else op_type
    return listed is None or _FLOATS[dtype] in listed(name, schema.since_version, variable)


def listed_floats(target: Target, node: ir.Node, opset: int) -> frozenset[str]:
    """Return the float types in the kernel table for the node's first float input or output."""
    schema = schema_of(node.op_type, node.domain, opset)
    if schema is None or node.domain or target.kernel_types is None:
        return frozenset()
    inputs, outputs = type_variables(node, schema)
    slots = [*zip(inputs, node.inputs, strict=True), *zip(outputs, node.outputs, strict=True)]
    floats = [name for name, value in slots if tensor_type(value) == ir.DataType.FLOAT]
    listed = target.kernel_types(
        node.op_type, schema.since_version, (floats or inputs or outputs)[0]
    )
    return listed.intersection(_FLOATS.values())
