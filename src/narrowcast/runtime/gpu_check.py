"""Proves that ONNX Runtime really computes on a GPU, before any job depends on it."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from narrowcast.errors import DeviceError
from narrowcast.runtime.devices import Gpu, list_gpus
from narrowcast.runtime.sessions import (
    CPU,
    RUNTIME_FAULTS,
    Runtime,
    explain_fault,
    load_gpu_libraries,
)
from narrowcast.spec import TargetName

# A convolution needs cuDNN, and a product needs cuBLAS.
_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
check (float[1, 8, 8, 8] x, float[8, 8, 1, 1] w) => (float[1, 8, 8, 8] y) {
    h = Conv(x, w)
    y = MatMul(h, x)
}
"""


def check_gpu(index: int) -> list[TargetName]:
    """The targets that this GPU serves. Raises `DeviceError` if it serves none."""
    gpus = list_gpus()
    if index >= len(gpus):
        raise DeviceError(
            f"there is no GPU {index}: the NVIDIA driver lists {len(gpus)}. "
            "Run `narrowcast doctor` to see what is missing"
        )
    if (fault := target_fault("cuda", gpus[index])) is not None:
        raise DeviceError(f"GPU {index} ({gpus[index].name}) is not usable: {fault}")
    return ["cuda"] if target_fault("tensorrt", gpus[index]) else ["cuda", "tensorrt"]


def target_fault(target: TargetName, gpu: Gpu) -> str | None:
    """Why a small model does not run on this target, or None if it does."""
    load_gpu_libraries()
    feed = {"x": np.ones((1, 8, 8, 8), np.float32), "w": np.ones((8, 8, 1, 1), np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.onnx")
        onnx.save(onnx.parser.parse_model(_MODEL), path)
        try:
            session = Runtime(target, gpu).for_accuracy(path)
            result = session.run(feed)["y"]
        except DeviceError as error:
            return str(error)
        except RUNTIME_FAULTS as error:
            return explain_fault(error)
    if CPU in session.placements().values():
        return "ONNX Runtime placed the test model's nodes on the CPU"
    return None if np.allclose(result, 64) else "the test model's result is wrong"
