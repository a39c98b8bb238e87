"""Define the target for ONNX Runtime's CUDA provider, which runs on NVIDIA's GPUs."""

import csv
import functools
import os
from importlib import metadata, resources

from narrowcast.errors import DeviceError
from narrowcast.files.stdout import stdout_to_stderr
from narrowcast.targets.base import COMMON_FUSIONS, GPU_BLOCKS, STORAGE, Device, DeviceKind, Target
from narrowcast.targets.nvml import NVIDIA, VISIBLE, NvidiaGpu, list_gpus

PROVIDER = "CUDAExecutionProvider"
_TURING = (7, 5)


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


def _activate(device: Device) -> None:
    """Find CUDA and cuDNN in the wheels that the `cuda` extra installs."""
    import onnxruntime

    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # NVML numbers the GPUs so
    if PROVIDER not in onnxruntime.get_available_providers():
        if any(metadata.distributions(name="onnxruntime-gpu")):
            raise DeviceError(
                "the package onnxruntime, which the `qnn` extra brings, has overwritten "
                "onnxruntime-gpu: run `pip install --force-reinstall --no-deps onnxruntime-gpu`"
            )
        return
    release = int(onnxruntime.cuda_version.partition(".")[0] or 0)
    if release >= 13 and isinstance(device, NvidiaGpu) and device.capability < _TURING:
        raise DeviceError(
            f"{device.name} has compute capability {'.'.join(map(str, device.capability))}, but "
            f"ONNX Runtime is built for CUDA {release}, which needs 7.5 (Turing) or later: "
            'use a newer GPU, or the target "webgpu"'
        )
    with stdout_to_stderr():
        onnxruntime.preload_dlls()


CUDA = Target(
    name="cuda",
    title="CUDA",
    device_kind=DeviceKind(
        name="cuda",
        discover=list_gpus,
        if_absent="the NVIDIA driver lists no GPU",
        activate=_activate,
        hides=lambda gpu: gpu.vendor_id == NVIDIA and VISIBLE in os.environ,
        output_memory="cuda",
    ),
    providers={PROVIDER: {}},
    reference_providers={PROVIDER: {"use_tf32": "0"}},
    precisions=("fp16", "bf16", "int8", "int4"),
    recipes=("fp16", "bf16", *GPU_BLOCKS, STORAGE),
    fusions=COMMON_FUSIONS,
    kernel_types=kernel_types,
    # bf16 kernels came one by one, and the table of kernels shows only this release's.
    first_releases={"bf16 tensors": "1.30"},
    capabilities={"bf16 tensors": "8.0", "fp8 tensors": "8.9"},  # Ampere and Ada
    remedy="install Narrowcast's `cuda` extra, which brings CUDA 13, and a driver from 580 on",
)
