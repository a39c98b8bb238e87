"""Check that each target really computes on this machine's devices, or say what is missing."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from narrowcast.backends import BACKENDS
from narrowcast.backends.base import Backend
from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors import DeviceError
from narrowcast.runtime.machine import describe_environment
from narrowcast.targets import TARGETS
from narrowcast.targets.base import CPU_PROVIDER, Device, Target

# On CUDA, a convolution needs cuDNN and a product needs cuBLAS.
_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
check (float[1, 8, 8, 8] x, float[8, 8, 1, 1] w) => (float[1, 8, 8, 8] y) {
    h = Conv(x, w)
    y = MatMul(h, x)
}
"""


@dataclass(frozen=True)
class Finding:
    target: str
    device: str | None
    state: Literal["ready", "emulated", "missing", "broken"]
    detail: str


def diagnose() -> Iterator[Finding]:
    for target in TARGETS.values():
        kind = target.device_kind
        try:
            devices = kind.discover()
        except DeviceError as error:
            yield Finding(target.name, None, "broken", explain_fault(error))
            continue
        if missing := target.why_not_installed():
            yield Finding(target.name, None, "missing", f"it {missing}")
        elif not devices:
            yield Finding(target.name, None, "emulated", f"only with --emulate: {kind.if_absent}")
        else:
            yield from (check_device(target, device) for device in devices)


def check_device(target: Target, device: Device) -> Finding:
    """Run a small model on the device, before any job depends on it."""
    backend = BACKENDS[target.runtime](target, device if target.needs_gpu else None)
    if backend.is_reference:
        return _check_cpu(target, device)
    name = f"{target.device_kind.address(device.index)} " * target.needs_gpu + device.name
    try:
        _run_small_model(backend := backend.activate())
    except DeviceError as error:
        return Finding(target.name, name, "broken", str(error))
    except RUNTIME_FAULTS as error:
        return Finding(target.name, name, "broken", f"{explain_fault(error)}: {target.remedy}")
    if backend.gpu and not target.needs_gpu:
        name = backend.gpu.name
    caveat = "" if backend.is_timed else ", so accuracy is real, but latency is not measured"
    return Finding(target.name, name, "ready", f"a test model ran on it{caveat}")


def _check_cpu(target: Target, cpu: Device) -> Finding:
    features = describe_environment().instruction_sets
    exact = any("vnni" in name or name in ("asimddp", "amx_int8") for name in features)
    detail = "do not saturate" if exact else "may saturate: avoid --full-range-int8"
    return Finding(target.name, cpu.name, "ready", f"its int8 products {detail}")


def _run_small_model(backend: Backend) -> None:
    feed = {"x": np.ones((1, 8, 8, 8), np.float32), "w": np.ones((8, 8, 1, 1), np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.onnx")
        onnx.save(onnx.parser.parse_model(_MODEL), path)
        session = backend.open(path)
    if CPU_PROVIDER in session.placements().values():
        raise RuntimeError("ONNX Runtime placed the test model's nodes on the CPU")
    if not np.allclose(session.run(feed)["y"], 64):
        raise RuntimeError("the test model's result is wrong")
