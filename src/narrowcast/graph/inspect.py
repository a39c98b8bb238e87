"""Describe loaded models."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir

from narrowcast.files.limits import DEFAULT_LIMITS, Limits
from narrowcast.graph.config import read_config
from narrowcast.graph.embeddings import position_count, table_rows
from narrowcast.graph.ir_gaps import MAP_DOMAIN
from narrowcast.graph.load import ModelSet, load_models
from narrowcast.graph.signature import Dim, MemberInfo, ModelInfo, ValueInfo
from narrowcast.graph.walk import is_random

_KEEP_VALUES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}


def inspect_model(
    path: Path, *, limits: Limits = DEFAULT_LIMITS, filename: str | None = None
) -> ModelInfo:
    """Validate a model file or zip and describe it. `filename` is what errors call it."""
    with tempfile.TemporaryDirectory(prefix="narrowcast-", ignore_cleanup_errors=True) as scratch:
        return describe_models(load_models(path, Path(scratch), limits=limits, filename=filename))


def describe_models(models: ModelSet) -> ModelInfo:
    members = [describe_member(name, model) for name, model in models.models.items()]
    return ModelInfo(
        members=members,
        size_bytes=models.size_bytes,
        sha256=models.sha256,
        config=read_config(models.companions),
    )


def describe_member(name: str, model: ir.Model) -> MemberInfo:
    graph = model.graph
    bodies = [node for function in model.functions.values() for node in function.all_nodes()]
    nodes = [*graph.all_nodes(), *bodies]
    weights = [value.const_value for each in model.graphs() for value in each.initializers.values()]
    overridable = graph.inputs if model.ir_version >= 4 else []
    return MemberInfo(
        name=name,
        inputs=[_describe_value(v) for v in graph.inputs if v.name not in graph.initializers],
        defaults=[_describe_value(v) for v in overridable if v.name in graph.initializers],
        outputs=[_describe_value(value) for value in graph.outputs],
        opset=graph.opset_imports.get("", graph.opset_imports.get("ai.onnx")),
        op_counts=dict(Counter(node.op_type for node in nodes).most_common()),
        parameters=sum(weight.size for weight in weights if weight is not None),
        is_random=any(map(is_random, nodes)),
        table_rows=table_rows(graph),
        positions=position_count(graph),
    )


def _describe_value(value: ir.Value) -> ValueInfo:
    held: Any = value.type
    optional = isinstance(held, ir.OptionalType)
    if optional:
        held = held.elem_type
    kinds: dict[type, Any] = {
        ir.TensorType: "tensor",
        ir.SequenceType: "sequence",
        ir.SparseTensorType: "sparse",
    }
    leaf = held
    while isinstance(leaf, ir.SequenceType):
        leaf = leaf.elem_type
    if isinstance(leaf, ir.OpaqueType):
        kind: Any = "map" if leaf.domain == MAP_DOMAIN else "unknown"
        return ValueInfo(name=value.name or "", kind=kind, dtype=None, shape=None)
    return ValueInfo(
        name=value.name or "",
        kind=kinds.get(type(held), "unknown"),
        dtype=_dtype_name(None if leaf is None else leaf.dtype),
        shape=None if value.shape is None else [_dim(dim) for dim in value.shape],
        optional=optional,
        producer=_producer(value),
    )


def _dtype_name(dtype: ir.DataType | None) -> str | None:
    if dtype is None or dtype == ir.DataType.UNDEFINED:
        return None
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name


def _dim(dim: int | ir.SymbolicDim) -> Dim:
    if isinstance(dim, int):
        return dim if dim >= 0 else None  # some exporters write -1 for a dynamic axis
    return dim.value or None


def _producer(value: ir.Value | None) -> str | None:
    while value is not None and (node := value.producer()) is not None:
        if node.op_type == "If":
            branches = (node.attributes[f"{side}_branch"].as_graph() for side in ("then", "else"))
            made = {_producer(body.outputs[node.outputs.index(value)]) for body in branches}
            return made.pop() if len(made) == 1 else node.op_type
        # A mean of probabilities is a probability too.
        if node.op_type not in {*_KEEP_VALUES, "ReduceMean"} or not node.inputs:
            return node.op_type
        value = node.inputs[0]
    return None
