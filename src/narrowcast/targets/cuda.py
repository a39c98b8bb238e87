"""Define the target for ONNX Runtime's CUDA provider, which runs on NVIDIA's GPUs."""

import csv
import functools
import os
from contextlib import suppress
from importlib import resources
from typing import Any

from narrowcast.streams import stdout_to_stderr
from narrowcast.targets.base import COMMON_FUSIONS, Device, DeviceKind, Target

PROVIDER = "CUDAExecutionProvider"
_NVIDIA = 0x10DE


def list_gpus() -> list[Device]:
    """Return the GPUs that NVML finds, numbered as CUDA numbers them in this process."""
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
        uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    except pynvml.NVMLError:  # there is no driver
        return []

    def describe(index: int, handle: Any) -> Device:
        memory = 0
        with suppress(pynvml.NVMLError):  # a GPU that shares the host's memory reports none
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        name = pynvml.nvmlDeviceGetName(handle)
        return Device(index, name, memory, {"device_id": str(index)}, _NVIDIA)

    visible = visible_gpus(uuids, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return [describe(index, handles[position]) for index, position in enumerate(visible)]


def visible_gpus(uuids: list[str], setting: str | None) -> list[int]:
    """Return the GPU indexes that CUDA_VISIBLE_DEVICES selects, by number or UUID prefix."""
    if setting is None:
        return list(range(len(uuids)))
    wanted = filter(None, map(str.strip, setting.split(",")))
    return [n for w in wanted for n, uuid in enumerate(uuids) if w == str(n) or uuid.startswith(w)]


def kernel_types(op_type: str, version: int, variable: str) -> frozenset[str]:
    """Return the types that have a CUDA kernel, by ONNX Runtime 1.30's list of operators."""
    found: set[str] = set()
    for row in _kernel_table().get(op_type, []):
        # "12+" means schema version 12 alone, for as long as that is the newest.
        versions = [int(part) for part in row["versions"].strip("[]+").split(",")]
        types = dict(part.split("=") for part in row["types"].split(";") if part)
        if versions[0] <= version <= versions[-1]:
            found.update(types.get(variable, types.get("T", "")).split(","))
    return frozenset(found - {""})


@functools.cache
def _kernel_table() -> dict[str, list[dict[str, str]]]:
    text = resources.files(__package__).joinpath("cuda_kernels.tsv").read_text()
    table: dict[str, list[dict[str, str]]] = {}
    for row in csv.DictReader(text.splitlines(), delimiter="\t"):
        name = f"{row['domain']}.{row['op']}".removeprefix("ai.onnx.")
        table.setdefault(name, []).append(row)
    return table


def _load_libraries(device: Device) -> None:
    """Find CUDA and cuDNN in the wheels that the `cuda` extra installs."""
    import onnxruntime

    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # NVML numbers the GPUs so
    if PROVIDER in onnxruntime.get_available_providers():
        with stdout_to_stderr():
            onnxruntime.preload_dlls()


CUDA = Target(
    name="cuda",
    title="CUDA",
    device_kind=DeviceKind(
        name="cuda",
        discover=list_gpus,
        if_absent="the NVIDIA driver lists no GPU",
        activate=_load_libraries,
        hides=lambda gpu: gpu.vendor_id == _NVIDIA and "CUDA_VISIBLE_DEVICES" in os.environ,
        output_memory="cuda",
    ),
    providers={PROVIDER: {}},
    reference_providers={PROVIDER: {"use_tf32": "0"}},
    precisions=("fp16", "bf16", "int8", "int4"),
    recipes=("fp16", "bf16", "blocks", "blocks+fp16", "int8-weights", "fp16-weights"),
    fusions=COMMON_FUSIONS,
    kernel_types=kernel_types,
    remedy="install Narrowcast's `cuda` extra, which brings CUDA and cuDNN, and a driver as new",
)
