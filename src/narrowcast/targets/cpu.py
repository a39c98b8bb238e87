"""Define the target for ONNX Runtime's CPU provider."""

import platform
from pathlib import Path

import psutil

from narrowcast.targets.base import (
    COMMON_FUSIONS,
    COMMON_PASSES,
    CPU_PROVIDER,
    Device,
    DeviceKind,
    Int8Rules,
    Target,
)


def cpu_field(name: str) -> str:
    """Return a field of Linux's /proc/cpuinfo, or an empty string on other systems."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    fields = (line.partition(":") for line in lines)
    return next((value.strip() for key, _, value in fields if key.strip() == name), "")


def this_cpu() -> Device:
    name = cpu_field("model name") or platform.processor() or platform.machine()
    return Device(0, name, psutil.virtual_memory().total)


CPU = Target(
    name="cpu",
    title="CPU",
    device_kind=DeviceKind(name="cpu", discover=lambda: [this_cpu()], is_gpu=False),
    providers={CPU_PROVIDER: {}},
    precisions=("fp16", "int8", "int4"),  # fp16 is only stored: the arithmetic stays fp32
    recipes=(
        *("int8-products", "int8-lstm", "int8-static"),
        *("blocks", "packed blocks", "int8-weights", "fp16-weights"),
    ),
    passes=(
        *COMMON_PASSES,
        "fp16 ops in fp32",  # as the provider computes them anyway
        *("folded into Conv", "fused GELU", "fusable RMSNorm", "separate residual sum"),
    ),
    fusions=(*COMMON_FUSIONS, "fused cache"),
    int8=Int8Rules(
        saturates=True, integer_regions=True, quantizes_block_inputs=True, lacks=("ConvTranspose",)
    ),
    timing="profiler",
)
