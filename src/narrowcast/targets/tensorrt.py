"""Define the target for ONNX Runtime's TensorRT provider, which falls back to CUDA."""

import ctypes
import re
from contextlib import suppress
from importlib import import_module, resources
from pathlib import Path

from narrowcast.errors import DeviceError
from narrowcast.targets.base import ShapeProfile, Target
from narrowcast.targets.cuda import CUDA

PROVIDER = "TensorrtExecutionProvider"


def engine_options(profile: ShapeProfile, own: Path, shared: Path) -> dict[str, str] | None:
    if any(re.search("[:,]", name) for name in profile):  # the provider splits its options there
        return None
    options = {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(own),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(shared),
    }
    for at, bound in enumerate(("min", "opt", "max") if profile else ()):
        shapes = (f"{name}:{'x'.join(map(str, each[at]))}" for name, each in profile.items())
        options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
    return options


def _load_libraries() -> None:
    """Load the libraries that the provider links to, since ONNX Runtime would not name them."""
    with suppress(ImportError):  # the system may have them instead
        import_module("tensorrt_libs")  # this loads those of the `tensorrt` extra
    provider = resources.files("onnxruntime") / "capi" / "libonnxruntime_providers_tensorrt.so"
    linked = provider.read_bytes() if provider.is_file() else b""
    for name in dict.fromkeys(re.findall(rb"libnv(?:infer|onnxparser)\.so\.\d+", linked)):
        try:
            ctypes.CDLL(name.decode())
        except OSError as error:
            raise DeviceError(f"TensorRT does not load ({error}): {TENSORRT.remedy}") from None


TENSORRT = Target(
    name="tensorrt",
    title="TensorRT",
    device_kind=CUDA.device_kind,
    # With no precision flag, TensorRT follows the model's own types.
    providers={PROVIDER: {}, **CUDA.providers},
    reference_providers=CUDA.reference_providers,
    precisions=("fp16", "bf16", "fp8", "int8"),
    recipes=("{int8,fp8}-static", "fp16", "bf16", "fp16-weights"),
    emitter="qdq",
    compiles_graph=True,
    # bf16 came with ONNX Runtime's pull request 24743, and fp8 with its move to TensorRT 10.
    first_releases={"bf16 tensors": "1.23", "fp8 tensors": "1.18"},
    capabilities=CUDA.capabilities,
    engine_options=engine_options,
    load_libraries=_load_libraries,
    # The CPU's integer kernels may saturate, which TensorRT's do not. The rewrites of Q/DQ that
    # come before any provider stay on, since TensorRT gets their result.
    emulation_config={
        "optimization.disable_specified_optimizers": (
            "QDQSelectorActionTransformer;QDQS8ToU8Transformer"
        )
    },
    remedy="install Narrowcast's `tensorrt` extra, or use the image of that name",
)
