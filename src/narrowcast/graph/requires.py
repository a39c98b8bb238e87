"""Read from a model which ONNX Runtime it needs, whoever made it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.load import load_graph
from narrowcast.graph.quantized import is_computed_once, precision_of
from narrowcast.graph.types import infer_types, schema_of, tensor_type
from narrowcast.graph.walk import input_at, inputs_of, is_op, made_by, name_of, sole_reader
from narrowcast.graph.weights import constant_of
from narrowcast.report import Requires
from narrowcast.targets.base import ONNX_RUNTIME, Target
from narrowcast.targets.releases import AFTER_DEQUANTIZE, OLDEST, first_release, release_order

METADATA_KEY = "narrowcast.requires"
_NEWEST_NUMBER = 100
_UNPACKS, _SPANS_BATCH = "weights computed as it loads", "ranges that span a batch"
_LARGE_WEIGHT = 1024
_MOVERS = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def required_runtime(*models: Path | ir.Model, target: Target, batch_size: int = 1) -> Requires:
    """Return what all of these models need to run on the target as they were judged."""
    return requirement_of(features_of(models), target, batch_size)


def shapes_of(models: Iterable[ir.Model]) -> dict[str, tuple[int, ...] | None]:
    """Return the shape of each input that must be fed, or None where a size is free."""
    inputs = (v for model in models for v in model.graph.inputs if not v.is_initializer())
    return {
        name_of(v): v.shape.numpy() if v.shape is not None and v.shape.is_static() else None
        for v in inputs
    }


def why_too_new(features: Iterable[str], target: Target, allowed: str | None) -> str | None:
    """Return why a job's `runtime_version` rules these features out, or None if it does not."""
    if allowed is None:
        return None
    needed = requirement_of(features, target)
    if release_order(needed.onnxruntime) <= release_order(allowed):
        return None
    return (
        f"it needs ONNX Runtime {needed.onnxruntime} for {' and '.join(needed.reasons)}, "
        f"but runtime_version is {allowed}"
    )


def features_of(models: Iterable[Path | ir.Model]) -> Iterator[str]:
    """Name all that the models ask of a runtime, in the words of `targets.releases`."""
    for given in models:
        model = _without_weights(load_graph(given) if isinstance(given, Path) else given)
        infer_types(model)
        yield from _model_features(model)


def follows_dequantize(node: ir.Node) -> bool:
    """Return whether a product is meant to compute in floats, on values that were quantized."""
    if not is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        return False
    source, weight = input_at(node, 0), input_at(node, 1)
    while mover := made_by(source, *_MOVERS):  # the runtime carries a Q/DQ pair past these
        source = mover.inputs[0]
    return (
        made_by(source, "DequantizeLinear") is not None
        and is_computed_once(weight)
        and made_by(weight, "DequantizeLinear") is None
        and sole_reader(node.outputs[0], "QuantizeLinear") is None
    )


def requirement_of(features: Iterable[str], target: Target, batch_size: int = 1) -> Requires:
    firsts = {feature: first_release(feature, target) for feature in set(features)}
    release = max(firsts.values(), key=release_order, default=OLDEST)
    reasons = [feature for feature, first in firsts.items() if first == release != OLDEST]
    capabilities = [least for feature, least in target.capabilities.items() if feature in firsts]
    return Requires(
        onnxruntime=release,
        reasons=sorted(reasons),
        runtime=None if target.runtime == ONNX_RUNTIME else target.runtime,
        compute_capability=max(capabilities, key=release_order, default=None),
        batch_size=batch_size if _SPANS_BATCH in firsts else None,
        graph_optimizations=_UNPACKS in firsts,
    )


def _model_features(model: ir.Model) -> Iterator[str]:
    # Each number brings the earlier ones, so that one beyond the table still meets its last row.
    yield from (f"IR version {number}" for number in _up_to(model.ir_version))
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        opsets = {_domain(name): number for name, number in graph.opset_imports.items()}
        for domain, newest in opsets.items():
            yield from (f"{domain} opset {number}".lstrip() for number in _up_to(newest))
        for node in graph.all_nodes():
            yield from _node_features(node, opsets.get(_domain(node.domain), 0))


def _node_features(node: ir.Node, opset: int) -> Iterator[str]:
    if node.domain == CONTRIB:  # these ops grow without a new opset
        op = node.op_type
        for side, values in (("input", node.inputs), ("output", node.outputs)):
            yield from (f"{op} with {side} {n}" for n, v in enumerate(values) if v and v.name)
        for name, attribute in node.attributes.items():
            yield f"{op} with {name}"
            if attribute.type == ir.AttributeType.INT:
                yield f"{op} with {name}={attribute.value}"
    elif (schema := schema_of(node.op_type, _domain(node.domain), opset)) is not None:
        op = f"{node.op_type}-{schema.since_version}"
    else:
        return
    yield op
    if node.op_type.startswith("DynamicQuantize"):
        yield _SPANS_BATCH
    stored = list(map(constant_of, inputs_of(node)))
    if None not in stored and any(each and each.size > _LARGE_WEIGHT for each in stored):
        yield _UNPACKS
    if follows_dequantize(node):
        yield AFTER_DEQUANTIZE
    for direction, values in (("from", node.inputs), ("to", node.outputs)):
        if values and (dtype := tensor_type(values[0])) is not None:
            yield f"{op} {direction} {dtype.name.lower()}"
            yield f"{precision_of(dtype)} tensors"


def _up_to(number: int) -> range:
    return range(1, min(number, _NEWEST_NUMBER) + 1)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _without_weights(model: ir.Model) -> ir.Model:
    """Return a copy whose large weights lie nowhere, since inferring types would copy them."""
    model = model.clone()
    for name, value in model.graph.initializers.items():
        if (tensor := value.const_value) is not None and tensor.size > _LARGE_WEIGHT:
            value.const_value = ir.ExternalTensor(
                "nowhere", None, None, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
    return model
