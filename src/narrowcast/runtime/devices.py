"""What hardware this machine has. Nothing here loads ONNX Runtime."""

import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

# The features that decide which int8 and half-precision kernels ONNX Runtime picks.
_INSTRUCTION_SETS = (
    *("sse4_1", "avx", "avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8"),
    *("asimd", "asimddp", "asimdhp", "i8mm", "sve"),
)


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    memory_bytes: int


def cpu_name() -> str:
    return _cpu_field("model name") or platform.processor() or platform.machine()


def instruction_sets() -> list[str]:
    """Empty where the operating system does not tell."""
    flags = (_cpu_field("flags") or _cpu_field("Features")).split()
    return [name for name in _INSTRUCTION_SETS if name in flags]


def core_count() -> int:
    """The cores that this process may use, within a container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, round(int(quota) / int(period))))
    except (OSError, ValueError):  # no cgroup, or "max"
        return cores


def list_gpus() -> list[Gpu]:
    """NVIDIA GPUs, numbered as CUDA numbers them in this process. Empty without a driver."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return parse_gpus(listing.stdout, os.environ.get("CUDA_VISIBLE_DEVICES"))


def parse_gpus(listing: str, visible: str | None) -> list[Gpu]:
    rows = [[cell.strip() for cell in line.split(",", 3)] for line in listing.splitlines()]
    rows = [row for row in rows if len(row) == 4]
    if visible is not None:
        wanted = [part.strip() for part in visible.split(",") if part.strip()]
        rows = [row for part in wanted for row in rows if part == row[0] or row[1].startswith(part)]
    gpus = []
    for index, (_, _, memory, name) in enumerate(rows):
        mebibytes = memory.removesuffix(" MiB")  # "[N/A]" where the memory is the host's
        gpus.append(Gpu(index, name, int(mebibytes) * 2**20 if mebibytes.isdigit() else 0))
    return gpus


def _cpu_field(name: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    fields = (line.partition(":") for line in lines)
    return next((value.strip() for key, _, value in fields if key.strip() == name), "")
