"""Runs another quantizer on one workload, for `compare`.

python -m benchmarks.engine.peers TOOL WORKLOAD_DIR METRIC BATCH_SIZE TOLERANCE OUT.onnx
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization
from onnxruntime.quantization.shape_inference import quant_pre_process

from benchmarks.engine.scoring import Batch, Feed, read_batches, sample_scores

CALIBRATION_SAMPLES = 128
VALIDATION_SAMPLES = 256


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: list[Batch]) -> None:
        self._feeds = iter([feed for feed, _ in batches])

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def is_convolutional(model: Path) -> bool:
    return sum(node.op_type == "Conv" for node in onnx.load(model).graph.node) > 1


def unchecked(model: Path, calibration: list[Batch], out: Path) -> None:
    """ONNX Runtime's fastest recipe for the kind of model, with no check of the accuracy."""
    prepared = out.with_suffix(".prepared")
    quant_pre_process(model, prepared, skip_symbolic_shape=True)
    if is_convolutional(model):
        unsigned = quantization.QuantType.QUInt8
        options = {"per_channel": True, "reduce_range": True, "activation_type": unsigned}
        quantization.quantize_static(prepared, out, Reader(calibration), **options)
    else:
        quantization.quantize_dynamic(prepared, out, op_types_to_quantize=["MatMul"])
    prepared.unlink()


def fused(model: Path, out: Path) -> None:
    """ONNX Runtime's transformer fusions and then dynamic int8, as Optimum and Olive apply them."""
    from onnxruntime.transformers.optimizer import optimize_model

    is_causal = [value.name for value in onnx.load(model).graph.input] == ["input_ids"]
    optimized = out.with_suffix(".fused")
    optimize_model(str(model), "gpt2" if is_causal else "bert").save_model_to_file(str(optimized))
    floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    kinds = ["MatMul", "Attention"]
    quantization.quantize_dynamic(optimized, out, kinds, extra_options=floats)
    optimized.unlink()


def openvino_int8(model: Path, calibration: list[Batch], out: Path) -> None:
    """NNCF's plain int8, for OpenVINO to run. `out` is its .xml file."""
    import nncf
    import openvino

    quantized = nncf.quantize(
        openvino.Core().read_model(model),
        nncf.Dataset(calibration, lambda batch: batch[0]),
        model_type=None if is_convolutional(model) else nncf.ModelType.TRANSFORMER,
        subset_size=len(calibration),
    )
    openvino.save_model(quantized, out, compress_to_fp16=False)


def nncf_with_accuracy_control(
    model: Path, calibration: list[Batch], batches: list[Batch], metric: str, drop: float, out: Path
) -> None:
    """NNCF's search for a mix of int8 and float, in OpenVINO. `out` is its .xml file."""
    import nncf
    import openvino

    original = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    items = [(b, original.run(None, b[0])[0] if metric == "cosine" else None) for b in batches]
    del original

    def validate(candidate: Callable, given: list) -> tuple[float, list[float]]:
        scores = [sample_scores(metric, b, candidate(b[0])[0], y).mean() for b, y in given]
        if metric == "perplexity":  # NNCF maximises
            return float(np.exp(-np.mean(scores))), [float(np.exp(-score)) for score in scores]
        return float(np.mean(scores)), list(map(float, scores))

    quantized = nncf.quantize_with_accuracy_control(
        openvino.Core().read_model(model),
        nncf.Dataset(calibration, lambda batch: batch[0]),
        nncf.Dataset(items, lambda item: item[0][0]),
        validate,
        max_drop=drop,
        drop_type=nncf.DropType.RELATIVE,
        model_type=None if is_convolutional(model) else nncf.ModelType.TRANSFORMER,
        subset_size=len(calibration),
    )
    openvino.save_model(quantized, out, compress_to_fp16=False)


def main(tool: str, folder: Path, metric: str, size: int, tolerance: float, out: Path) -> None:
    model, batches = folder / "model.onnx", read_batches(folder / "tune.npz", size)
    calibration = batches[: CALIBRATION_SAMPLES // size]
    if tool == "unchecked":
        unchecked(model, calibration, out)
    elif tool == "fused":
        fused(model, out)
    elif tool == "openvino":
        openvino_int8(model, calibration, out)
    elif tool == "static":
        quantization.quantize_static(model, out, Reader(calibration))
    else:
        validation = batches[: VALIDATION_SAMPLES // size]
        nncf_with_accuracy_control(model, calibration, validation, metric, tolerance, out)


if __name__ == "__main__":
    tool, folder, metric, size, tolerance, out = sys.argv[1:]
    main(tool, Path(folder), metric, int(size), float(tolerance), Path(out))
