"""List the runtimes that can judge a model. A new one is a file here and a line below."""

from narrowcast.backends.base import Backend
from narrowcast.backends.emulation import Emulation
from narrowcast.backends.onnx_runtime import OnnxRuntime
from narrowcast.backends.openvino import OpenVino
from narrowcast.backends.qnn import Qnn
from narrowcast.errors import DeviceError
from narrowcast.runtime.machine import core_count
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS

BACKENDS: dict[str, type[Backend]] = {
    "ONNX Runtime": OnnxRuntime,
    "OpenVINO": OpenVino,
    "ONNX Runtime QNN": Qnn,
}
"""Each target names its own as `runtime`."""


def choose_backend(spec: Spec, device_index: int) -> Backend:
    """Use the target's real device, unless the job asks for emulation."""
    target, threads = TARGETS[spec.target], spec.threads or core_count()
    if spec.is_emulated:
        return Emulation(target, None, threads)
    if missing := target.why_not_installed():
        raise DeviceError(f'target "{target.name}" {missing}')
    kind, gpu = target.device_kind, None
    if target.needs_gpu:
        if device_index >= len(gpus := kind.discover()):
            lack = f"this machine has only {len(gpus)}" if gpus else kind.if_absent
            raise DeviceError(
                f'target "{target.name}" needs {kind.address(device_index)}, but {lack}: run where '
                "there is one, or tune with --emulate for a verdict that is never confirmed"
            )
        gpu = gpus[device_index]
    return BACKENDS[target.runtime](target, gpu, threads).activate()
