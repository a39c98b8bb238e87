"""Rule out half precision before any probe, by ranges, masks and arithmetic on positions."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import inputs_of, is_op, name_of
from narrowcast.graph.weights import constant_of, read
from narrowcast.recipes.context import Context
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import FLOAT, LARGE, stored_behind

HEADROOM = 4.0
"""Unseen data may be this many times larger, or smaller, than anything seen in calibration."""
_LIMITS = {ir.DataType.FLOAT16: (2.0**-14, 65504.0), ir.DataType.BFLOAT16: (2.0**-126, 1e30)}
"""These are the smallest normal and largest values. bf16 is capped, as it rounds masks to −inf."""
_LOSE_THE_MASK = (
    *("Softmax", "Exp", "Sigmoid", "Tanh", "Relu", "LayerNormalization", "RMSNormalization"),
    *("ReduceMax", "MaxPool", "GlobalMaxPool"),
)
_NEED_EXACT_INPUTS = ("Floor", "Ceil", "Round", "Range", "Mod", "Sin", "Cos")


def range_fault(
    tensors: Iterable[str],
    constants: Iterable[tuple[str, ir.TensorProtocol]],
    dtype: ir.DataType,
    context: Context,
    headroom: float = HEADROOM,
) -> str | None:
    """Return why these values do not fit `dtype`, or None. An uncalibrated tensor passes."""
    smallest, largest = _LIMITS[dtype]
    masked = _masked_tensors(context, dtype)
    for name in tensors:
        if name in masked:
            return "a mask or another constant that is too large flows through it"
        if (values := context.calibration.distributions.get(name)) is None:
            continue
        if values.peak * headroom > largest:
            return f"its values reach {values.peak:.3g}, too close to overflow"
        if 0 < values.peak < smallest * headroom:
            return f"its values stay below {values.peak:.3g}, too close to underflow"
    faults = (constant_fault(name, tensor, dtype, context) for name, tensor in constants)
    return next(filter(None, faults), None)


def constant_fault(
    name: str, tensor: ir.TensorProtocol, dtype: ir.DataType, context: Context
) -> str | None:
    (smallest, largest), peak = _LIMITS[dtype], _peak(name, tensor, context)
    if peak > largest:
        return f"a constant reaches {peak:.3g}, which would overflow"
    if 0 < peak < smallest:
        return f"a constant is only {peak:.3g}, which would underflow"
    return None


def exact_nodes(context: Context) -> frozenset[str]:
    """Find the nodes that compute sizes or positions in floats: fp16 skips integers over 2048."""
    nodes = [op.node for op in context.ops]
    return context.memo.get("exact", lambda: frozenset(_from_integers(nodes) | _to_integers(nodes)))


def _peak(name: str, tensor: ir.TensorProtocol, context: Context) -> float:
    def measure() -> float:
        values = read(tensor)
        peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
        return math.inf if math.isnan(peak) else peak

    return context.memo.get(("peak", name), measure)


def _masked_tensors(context: Context, dtype: ir.DataType) -> frozenset[str]:
    """Find the tensors that carry a mask from the graph, as unpadded samples never show one."""
    limit = _LIMITS[dtype][1] / 2

    def is_mask(value: ir.Value) -> bool:
        tensor = constant_of(value)
        if tensor is None or tensor.dtype != FLOAT or not tensor.size:
            return False
        return _peak(name_of(value), tensor, context) > limit and read(tensor).min() < -limit

    def follow() -> frozenset[str]:
        masked: set[str] = set()
        for node in (op.node for op in context.ops):
            fill = node.attributes.get_tensor("value") if is_op(node, "ConstantOfShape") else None
            starts = fill is not None and fill.dtype == FLOAT and fill.numpy().min() < -limit
            given = any(name_of(value) in masked or is_mask(value) for value in inputs_of(node))
            ends = is_op(node, *_LOSE_THE_MASK) or class_of(node) == "low"
            bounds = is_op(node, "Clip", "Max") and not masked & set(map(name_of, node.inputs))
            if (starts or given) and not ends and not bounds:
                masked |= {name_of(v) for v in node.outputs if tensor_type(v) in (FLOAT, None)}
        return frozenset(masked)

    return context.memo.get(("masked", dtype), follow)


def _is_float(value: ir.Value) -> bool:
    dtype = tensor_type(value)
    return dtype is None or dtype.is_floating_point()


def _from_integers(nodes: list[ir.Node]) -> set[str]:
    """Find the nodes whose floats come only from integers and small constants."""
    exact, counted = set[str](), set[ir.Value]()
    for node in nodes:
        floats = [value for value in inputs_of(node) if _is_float(value)]
        stored = [constant_of(stored_behind(value)) for value in floats]
        varying = [value for value, tensor in zip(floats, stored, strict=True) if tensor is None]
        learned = any(tensor is not None and tensor.size >= LARGE for tensor in stored)
        weighted = is_op(node, "Conv", "ConvTranspose") and any(t is not None for t in stored)
        looks_up = is_op(node, "Gather") and not varying
        if not (learned or weighted or looks_up) and counted.issuperset(varying):
            exact.add(name_of(node))
            counted.update(node.outputs)
    return exact


def _to_integers(nodes: list[ir.Node]) -> set[str]:
    """Find the light nodes whose result becomes an integer or an angle."""
    exact, wanted = set[str](), set[ir.Value]()
    for node in reversed(nodes):
        to_integer = is_op(node, "Cast") and not _is_float(node.outputs[0])
        if to_integer and node.outputs[0].dtype == ir.DataType.BOOL:
            continue
        feeds = class_of(node) != "low" and not wanted.isdisjoint(node.outputs)
        if to_integer or feeds or is_op(node, *_NEED_EXACT_INPUTS):
            exact.add(name_of(node))
            wanted.update(value for value in inputs_of(node) if _is_float(value))
        elif is_op(node, "Resize", "Upsample"):
            wanted.update(value for value in inputs_of(node)[1:] if _is_float(value))
    return exact
