"""Which element types the CUDA provider has kernels for, from the table beside this file.

The table holds the facts of ONNX Runtime 1.30's operator list. It is the prior: on a real GPU each
kind of op is also placed once, alone, before it is offered.
"""

import csv
import functools
from dataclasses import dataclass
from importlib import resources

import onnx_ir as ir

from narrowcast.graph.types import schema_of, tensor_type, type_variables

_TYPE_NAMES = {ir.DataType.FLOAT: "float", ir.DataType.DOUBLE: "double"}


@dataclass(frozen=True)
class _Kernel:
    first: int
    last: int
    types: dict[str, frozenset[str]]


def type_name(dtype: ir.DataType) -> str:
    """As ONNX's schemas spell it."""
    return _TYPE_NAMES.get(dtype, dtype.name.lower())


def cuda_types(op_type: str, opset: int, variable: str) -> frozenset[str]:
    """The types that the kernels of a standard op take for one type variable of its schema."""
    schema = schema_of(op_type, "", opset)
    found: set[str] = set()
    for kernel in _table().get(op_type, []) if schema else []:
        if schema and kernel.first <= schema.since_version <= kernel.last:
            found |= kernel.types.get(variable) or kernel.types.get("T") or frozenset()
    return frozenset(found)


def cuda_float_types(node: ir.Node, opset: int) -> frozenset[str]:
    """The types that the node's kernel takes for its first input, or else its first output."""
    schema = schema_of(node.op_type, node.domain, opset)
    if schema is None or node.domain:
        return frozenset()
    inputs, outputs = type_variables(node, schema)
    slots = [*zip(inputs, node.inputs, strict=True), *zip(outputs, node.outputs, strict=True)]
    floats = [name for name, value in slots if tensor_type(value) == ir.DataType.FLOAT]
    return cuda_types(node.op_type, opset, (floats or inputs or outputs)[0])


@functools.cache
def _table() -> dict[str, list[_Kernel]]:
    text = resources.files(__package__).joinpath("cuda_kernels.tsv").read_text()
    table: dict[str, list[_Kernel]] = {}
    for row in csv.DictReader(text.splitlines(), delimiter="\t"):
        if row["domain"] == "ai.onnx":
            # "12+" means schema version 12 alone, for as long as that is the newest.
            versions = [int(part) for part in row["versions"].strip("[]+").split(",")]
            pairs = (part.split("=") for part in row["types"].split(";") if part)
            types = {variable: frozenset(names.split(",")) for variable, names in pairs}
            table.setdefault(row["op"], []).append(_Kernel(versions[0], versions[-1], types))
    return table
