"""Judges a tuned model with ONNX's own tools, and none of the product's."""

import os
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import narrowcast
from narrowcast.targets.webgpu import list_adapters

HEAVY = {"MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN"}
HALVES = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}


class MatMul(OpRun):
    """Accumulates in fp32 and rounds the result, as GPU kernels do."""

    def _run(self, a, b):
        return (np.matmul(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype),)


def tune(model, data, **options):
    """The report and the path of the tuned model."""
    result = narrowcast.tune(model, data, **{"metric": "relative_l2", "tolerance": 0.02} | options)
    path = model.with_name("tuned.onnx")
    result.save(path)
    return result.report, path


def retune(model, data, **options):
    """As `tune`, with the measurements of earlier jobs on this model, which saves half the time."""
    return tune(model, data, home=model.with_name("home"), **options)


def session(path, *, on_webgpu=False):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    if on_webgpu:
        options.add_provider_for_devices(
            [list_adapters()[0].plugin_device], {"preserveDevice": "1"}
        )
        return ort.InferenceSession(path, options, enable_fallback=False)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class InOpenVino:
    """Run a model with OpenVINO's default settings, as a session of ONNX Runtime would."""

    def __init__(self, path):
        with patch.dict(os.environ, CI="true"):  # this declines its telemetry
            import openvino

        self.compiled = openvino.Core().compile_model(path, "CPU")

    def run(self, _, feed):
        return self.compiled(feed).to_tuple()


def feeds(data):
    for path in sorted(data.glob("*.npz")):
        feed = {}
        with np.load(path) as arrays:
            for key, value in arrays.items():
                name, dot, _ = key.partition(".")
                feed[name] = [*feed.get(name, []), value] if dot else value
        yield feed


def flatten(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return np.concatenate([np.empty(0), *map(flatten, value)])
    return np.asarray(value, np.float64).ravel()


def distance(source, tuned, samples, *, true_halves=False, on_webgpu=False, in_openvino=False):
    """The worst output's relative L2 error. `samples` is a folder of feeds, or the feeds."""
    samples = list(samples if isinstance(samples, list) else feeds(samples))
    original = session(source)
    if true_halves:
        lowered = ReferenceEvaluator(onnx.load(tuned), new_ops=[MatMul])
    elif in_openvino:
        lowered = InOpenVino(tuned)
    else:
        lowered = session(tuned, on_webgpu=on_webgpu)
    with warnings.catch_warnings(action="ignore"):
        runs = [[m.run(None, f) for f in samples] for m in (original, lowered)]
    worst = 0.0
    for outputs in zip(zip(*runs[0], strict=True), zip(*runs[1], strict=True), strict=True):
        expected, actual = map(flatten, outputs)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        error = np.linalg.norm(actual[finite] - expected[finite])
        assert np.isfinite(error)
        worst = max(worst, error / max(np.linalg.norm(expected[finite]), 1e-30))
    return worst


def assert_valid_with_same_interface(source, tuned):
    def interface(path):
        model = onnx.load(path, load_external_data=False)
        weights = {tensor.name for tensor in model.graph.initializer}
        values = [*model.graph.input, *model.graph.output]
        declared = [(value.name, value.type) for value in values if value.name not in weights]
        metadata = [e for e in model.metadata_props if not e.key.startswith("narrowcast.")]
        return declared, metadata, model.doc_string

    onnx.checker.check_model(tuned, full_check=True)
    assert interface(tuned) == interface(source)


def without_verdict(path):
    """A tuned model's bytes, up to the entries that are added after its verdict."""
    content = Path(path).read_bytes()
    return content[: content.rindex(b"narrowcast.verdict") - 4]


def typed_nodes(path):
    """Every node, bodies included, with the element types of its inputs."""

    def visit(graph, types):
        values = [*graph.input, *graph.value_info, *graph.output]
        types = types | {value.name: value.type.tensor_type.elem_type for value in values}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for node in graph.node:
            yield node, [types.get(name) for name in node.input]
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from visit(attribute.g, types)

    return list(visit(onnx.shape_inference.infer_shapes(onnx.load(path)).graph, {}))


def half_share(path):
    heavy = [types for node, types in typed_nodes(path) if node.op_type in HEAVY]
    return np.mean([not HALVES.isdisjoint(types) for types in heavy])


def op_types(path):
    return [node.op_type for node, _ in typed_nodes(path)]


def optimized(path):
    """The nodes of the graph that ONNX Runtime makes with default options, bodies included."""

    def visit(graph):
        for node in graph.node:
            yield node
            for body in (each.g for each in node.attribute if each.HasField("g")):
                yield from visit(body)

    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return list(visit(onnx.load(options.optimized_model_filepath).graph))


def integer_kernels(path):
    """How many ops of each type ONNX Runtime computes on quantized values."""
    products = {"QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits"}
    kernels = [node.op_type for node in optimized(path)]
    return Counter(
        "MatMul" if kernel in products else kernel.removeprefix("QLinear")
        for kernel in kernels
        if kernel in products or kernel.startswith("QLinear")
    )


def size(path):
    return onnx.load(path).ByteSize()


def assert_no_redundant_casts(path):
    casts = [(node, types) for node, types in typed_nodes(path) if node.op_type == "Cast"]
    target = {node.output[0]: onnx.helper.get_node_attr_value(node, "to") for node, _ in casts}
    halving = [n for n, types in casts if HALVES & {types[0], target[n.output[0]]}]
    made = {node.output[0] for node in halving}
    assert len({(node.input[0], target[node.output[0]]) for node in halving}) == len(halving)
    assert not [node.name for node in halving if node.input[0] in made]
