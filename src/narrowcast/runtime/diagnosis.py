"""What this machine can do for each target, and what it lacks."""

from dataclasses import dataclass
from importlib import metadata

import onnxruntime as ort

from narrowcast.runtime.devices import Gpu
from narrowcast.runtime.gpu_check import target_fault
from narrowcast.runtime.sessions import CUDA
from narrowcast.spec import TargetName

_REMEDIES: dict[TargetName, str] = {
    "cuda": "install Narrowcast's `cuda` extra, which brings CUDA and cuDNN, and a driver as new",
    "tensorrt": "install the TensorRT 10 libraries, which the `cuda` extra does not bring",
}


@dataclass(frozen=True)
class Finding:
    target: TargetName
    device: str | None
    state: str
    """`ready`, `emulated` or `broken`."""
    detail: str


def diagnose(cpu: str, instruction_sets: list[str], gpus: list[Gpu]) -> list[Finding]:
    findings = [_check_cpu(cpu, instruction_sets)]
    for target in _REMEDIES:
        if not gpus:
            detail = "the NVIDIA driver lists no GPU, so latency is not measured"
            findings.append(Finding(target, None, "emulated", detail))
        findings += [_check_gpu(target, gpu) for gpu in gpus]
    return findings


def _check_cpu(cpu: str, instruction_sets: list[str]) -> Finding:
    installed = {each.name for each in metadata.distributions()}
    if {"onnxruntime", "onnxruntime-gpu"} <= installed:
        detail = "onnxruntime and onnxruntime-gpu overwrite each other: remove both, and reinstall"
        return Finding("cpu", cpu, "broken", detail)
    if any("vnni" in name or name in ("asimddp", "amx_int8") for name in instruction_sets):
        return Finding("cpu", cpu, "ready", "its int8 products do not saturate")
    return Finding("cpu", cpu, "ready", "its int8 products may saturate: avoid --full-range-int8")


def _check_gpu(target: TargetName, gpu: Gpu) -> Finding:
    device = f"cuda:{gpu.index} {gpu.name}"
    if CUDA not in ort.get_available_providers():
        return Finding(target, device, "broken", "this build of ONNX Runtime has no CUDA provider")
    if (fault := target_fault(target, gpu)) is not None:
        return Finding(target, device, "broken", f"{_REMEDIES[target]} ({fault})")
    return Finding(target, device, "ready", "a test model ran on it")
