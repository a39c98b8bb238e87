"""A model and data so small that a whole job takes seconds."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 128
QUICK_JOB = {"objective": "size", "precisions": ["int8"], "metric": "cosine", "threads": 1}
"""Options under which the model always gains, whatever the clock says."""


def build_model(*, seed=0, width=WIDTH, first_name="first") -> onnx.ModelProto:
    random = np.random.default_rng(seed)
    weights = random.normal(scale=width**-0.5, size=(2, width, width)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w0"], ["hidden"], name=first_name),
            helper.make_node("Relu", ["hidden"], ["active"], name="relu"),
            helper.make_node("MatMul", ["active", "w1"], ["y"], name="second"),
        ],
        "dense",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", width])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", width])],
        [numpy_helper.from_array(weight, f"w{index}") for index, weight in enumerate(weights)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def write_model(path: Path, **options) -> Path:
    onnx.save(build_model(**options), path)
    return path


def write_data(path: Path, *, width=WIDTH, samples=160) -> Path:
    np.savez(path, x=np.random.default_rng(1).normal(size=(samples, width)).astype(np.float32))
    return path


def cosine_between(original: Path | bytes, tuned: Path | bytes, *, width=WIDTH) -> float:
    """The mean cosine of two models' outputs on new inputs, by stock ONNX Runtime."""
    import onnxruntime

    feed = {"x": np.random.default_rng(2).normal(size=(64, width)).astype(np.float32)}
    first, second = (
        onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feed)[0]
        for model in (original, tuned)
    )
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(np.mean(np.sum(first * second, axis=1) / norms))
