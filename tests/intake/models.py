"""A small classifier with data that it gets mostly right."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.data.helpers import tokenizer_json, write

WIDTH, CLASSES = 96, 4
_RANDOM = np.random.default_rng(0)
_FIRST = (_RANDOM.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5).astype(np.float32)
_SECOND = (_RANDOM.standard_normal((WIDTH, CLASSES)) / WIDTH**0.5).astype(np.float32)


def classifier():
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "first"], ["product"], "hidden"),
            helper.make_node("Relu", ["product"], ["active"], "relu"),
            helper.make_node("MatMul", ["active", "second"], ["logits"], "head"),
        ],
        "classifier",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", WIDTH])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", CLASSES])],
        [numpy_helper.from_array(_FIRST, "first"), numpy_helper.from_array(_SECOND, "second")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def samples(count=120):
    x = np.random.default_rng(1).standard_normal((count, WIDTH)).astype(np.float32)
    return {"x": x, "label": (np.maximum(x @ _FIRST, 0) @ _SECOND).argmax(1)}


def save_with_external_data(path, location="weights.bin"):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(classifier(), path, save_as_external_data=True, location=location)
    return path


FOLDER_RESULT = [
    "1_Pooling/config.json",
    "README.md",
    "config.json",
    "onnx/model.onnx",
    "onnx/model.onnx_data",
    "tokenizer.json",
]


def model_folder(path):
    """A repository as the Hub has them. Its result has the files in `FOLDER_RESULT`."""
    save_with_external_data(path / "onnx/model.onnx", "model.onnx_data")
    save_with_external_data(path / "onnx/model_fp16.onnx", "model_fp16.onnx_data")
    files = {"config.json": {"model_type": "tiny"}, "1_Pooling/config.json": {"mean": True}}
    files |= {"tokenizer.json": tokenizer_json(), "model.safetensors": b"PyTorch's weights"}
    return write(path, files | {"openvino/model.xml": "<net/>", "openvino/model.bin": b"1"})
