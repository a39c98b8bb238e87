"""Describe the machine that a job runs on."""

import os
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import onnx
import onnxruntime

from narrowcast.report import Environment
from narrowcast.targets.base import Device
from narrowcast.targets.cpu import cpu_field, this_cpu

# The features that decide which int8 and half-precision kernels ONNX Runtime picks.
_INSTRUCTION_SETS = (
    *("sse4_1", "avx", "avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8"),
    *("asimd", "asimddp", "asimdhp", "i8mm", "sve"),
)


def describe_environment(gpu: Device | None = None, further: Mapping[str, str] = {}) -> Environment:
    flags = (cpu_field("flags") or cpu_field("Features")).split()
    versions = {
        name: metadata.version(name) for name in ("narrowcast", "onnx-ir", "numpy", "scipy")
    }
    versions |= {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
    return Environment(
        cpu=this_cpu().name,
        instruction_sets=[name for name in _INSTRUCTION_SETS if name in flags],
        cores=core_count(),
        gpu=None if gpu is None else gpu.name,
        software_adapter=gpu is not None and gpu.is_software,
        platform=f"{platform.system()} {platform.machine()}",
        versions=versions | {**further, "python": platform.python_version()},
    )


def core_count() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, round(int(quota) / int(period))))
    except (OSError, ValueError):  # no cgroup, or "max"
        return cores
