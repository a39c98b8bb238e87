"""Recognise the ops that compute on quantized values, in a user's model or in a session."""

import onnx_ir as ir

from narrowcast.graph.formulas import STEPS
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import inputs_of, int_attribute, is_op, made_by, readers
from narrowcast.graph.weights import constant_of
from narrowcast.targets.base import Precision

_INTEGER_KERNELS = ("QLinear", "QGemm", "QAttention", "QEmbed", "DynamicQuantize", "MatMulInteger")
_BLOCK_KERNELS = ("MatMulNBits", "GatherBlockQuantized", "MatMulBnb4")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


def is_quantized_kernel(op_type: str) -> bool:
    return op_type.startswith((*_INTEGER_KERNELS, *_BLOCK_KERNELS, "ConvInteger"))


def precision_of(dtype: ir.DataType | None) -> Precision:
    """Name the narrowest precision that holds a type. Wider types than fp32 count as fp32."""
    if dtype is None or dtype == ir.DataType.STRING or dtype.bitwidth > 16:
        return "fp32"
    if dtype.bitwidth == 16:
        return "bf16" if dtype == ir.DataType.BFLOAT16 else "fp16"
    return "int4" if dtype.bitwidth < 8 else "fp8" if dtype.is_floating_point() else "int8"


def is_computed_once(value: ir.Value | None, steps: int = 8) -> bool:
    """Return whether a value is stored, or a formula of what is stored in so many steps."""
    if steps and (node := made_by(value, *STEPS)) is not None:
        return all(is_computed_once(each, steps - 1) for each in inputs_of(node))
    return constant_of(value) is not None


def quantized_as(node: ir.Node) -> Precision | None:
    """Return the precision of an op that came quantized, as its own type or between Q and DQ."""
    if node.op_type in _BLOCK_KERNELS:
        return "int8" if int_attribute(node, "bits", 4) == 8 else "int4"
    if is_quantized_kernel(node.op_type):
        return "int8"
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        narrow = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
        found = precision_of(dtype := tensor_type(narrow))
        is_integer = dtype is None or dtype.is_integer()
        return "int8" if is_integer and found != "int4" else found  # also an int32 bias
    if is_op(node, *_PRODUCTS):
        sources = [_dequantized(value) for value in inputs_of(node)[:2]]
    elif _is_quantized_next(node):
        floats = [v for v in inputs_of(node) if tensor_type(v) in (ir.DataType.FLOAT, None)]
        sources = list(map(_dequantized, floats))
    else:
        return None
    return quantized_as(sources[-1]) if sources and sources[-1] and all(sources) else None


def _dequantized(value: ir.Value | None) -> ir.Node | None:
    while (mover := made_by(value, "Transpose", "Reshape", "Flatten", "Identity")) is not None:
        value = mover.inputs[0]
    return made_by(value, "DequantizeLinear")


def _is_quantized_next(node: ir.Node) -> bool:
    following = [reader for value in node.outputs for reader in readers(value)]
    return bool(following) and all(is_op(reader, "QuantizeLinear") for reader in following)
