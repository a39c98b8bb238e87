"""Define the target for ONNX Runtime's TensorRT provider, which falls back to CUDA."""

from narrowcast.targets.base import Target
from narrowcast.targets.cuda import CUDA

TENSORRT = Target(
    name="tensorrt",
    title="TensorRT",
    device_kind=CUDA.device_kind,
    # With no precision flag, TensorRT follows the model's own types.
    providers={"TensorrtExecutionProvider": {}, **CUDA.providers},
    reference_providers=CUDA.reference_providers,
    precisions=("fp16", "bf16", "fp8", "int8"),
    recipes=("fp16", "bf16", "int8-static", "fp8-static", "fp16-weights"),
    compiles_graph=True,
    # The CPU's integer kernels may saturate, which TensorRT's do not.
    emulation_config={"session.disable_quant_qdq": "1"},
    remedy="install the TensorRT 10 libraries, which the `cuda` extra does not bring",
)
