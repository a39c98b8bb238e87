"""Define the target for ONNX Runtime's CPU provider."""

import platform
from pathlib import Path

import psutil

from narrowcast.targets.base import (
    COMMON_FUSIONS,
    COMMON_PASSES,
    CPU_PROVIDER,
    PASS_RANGES,
    STORAGE,
    Device,
    DeviceKind,
    Quantizers,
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
        "int8-dynamic{+rows,+smooth+rows,+smooth+rows+outliers}",
        "int8-{fixed,dynamic}{,+smooth,+smooth+split,+smooth+rotated,+smooth+outliers}",
        "int8-{lstm,static}",
        "int4-blocks{128,64,32}{,+smooth}",
        "int8-blocks128",
        STORAGE,
        "int{6,5,3}-blocks64{,+smooth}",
        "int{5,4,3}-blocks64+smooth+frequent",
        "int8-{fixed,dynamic}+smooth{,+outliers}+packed{6,5,4}",
        "int8-dynamic+smooth+rows+packed{6,5,4}",
    ),
    passes=(
        *COMMON_PASSES,
        "fp16 ops in fp32",  # as the provider computes them anyway
        *("folded into Conv", "fused GELU", "fusable RMSNorm", "separate residual sum"),
    ),
    fusions=(*COMMON_FUSIONS, "fused cache"),
    quantizers=Quantizers(
        quantized_results=("Conv", "ConvTranspose"),
        integer_ops=(
            *("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu"),
        ),
        pass_ranges=PASS_RANGES,
        lacks=("ConvTranspose",),
        signed=False,
        saturates=True,
        absorbs_tails=True,
        integer_bias=True,
        rounds_between=True,
        quantizes_block_inputs=True,
    ),
    timing="profiler",
)
