"""Define the target for ONNX Runtime's WebGPU provider, a plugin for the GPUs of any maker."""

import functools
import os
import sys
from importlib.util import find_spec
from typing import Any

from narrowcast.errors import DeviceError
from narrowcast.targets import vulkan
from narrowcast.targets.base import (
    COMMON_FUSIONS,
    GPU_BLOCKS,
    STORAGE,
    Device,
    DeviceKind,
    Quantizers,
    Target,
)
from narrowcast.targets.plugins import register_plugin

PROVIDER, _PACKAGE = "WebGpuExecutionProvider", "onnxruntime_ep_webgpu"
ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"


def list_adapters() -> list[Device]:
    """Return the GPUs that the plugin can use. A software adapter counts only if there is none."""
    listed = plugin_devices()
    if not listed:
        return []
    drivers = vulkan.list_adapters() if sys.platform == "linux" else None
    found: list[Device] = []
    # ONNX Runtime's order differs between processes, and an index must not.
    for handle in sorted(listed, key=lambda each: (not _is_discrete(each), _bus(each))):
        card = handle.device
        name, integrated = card.metadata.get("Description"), not _is_discrete(handle)
        if drivers is not None:
            driver = next((d for d in drivers if d[:2] == (card.vendor_id, card.device_id)), None)
            if driver is None or driver.kind == vulkan.SOFTWARE:
                continue
            name, integrated = driver.name, driver.kind == vulkan.INTEGRATED
        if card.type.name == "GPU":
            # The plugin ignores the device that it is given, and chooses one by this option.
            options = {"powerPreference": "low-power" if integrated else "high-performance"}
            name = name or f"{card.vendor} GPU {card.device_id:04x}"
            found.append(Device(len(found), name, 0, options, card.vendor_id, handle))
    software = [driver.name for driver in drivers or () if driver.kind == vulkan.SOFTWARE]
    if not found and software and os.environ.get(ALLOW_SOFTWARE) == "1":
        name = f"{software[0]}, a software adapter"
        return [Device(0, name, plugin_device=listed[0], is_software=True)]
    return found


@functools.cache
def plugin_devices() -> list[Any]:
    return [] if find_spec(_PACKAGE) is None else register_plugin(_PACKAGE, PROVIDER)


def _is_discrete(handle: Any) -> bool:
    return bool(handle.device.metadata.get("Discrete") == "1")


def _bus(handle: Any) -> str:
    return str(handle.device.metadata.get("pci_bus_id", ""))


def _single_out(device: Device) -> None:
    """Make sure that the plugin cannot take another GPU of the same power preference."""
    if sum(other.options == device.options for other in list_adapters()) > 1:
        # Mesa then shows this process no other GPU. Identical GPUs differ only in their bus.
        os.environ["DRI_PRIME"] = (
            f"pci-{_bus(device.plugin_device).replace(':', '_').replace('.', '_')}!"
        )
        if sys.platform != "linux" or len(vulkan.list_adapters()) != 1:
            raise DeviceError(
                f"the WebGPU provider cannot be told to use {device.name} rather than another GPU "
                "of this machine: run in a container that sees only one"
            )


WEBGPU = Target(
    name="webgpu",
    title="WebGPU",
    device_kind=DeviceKind(
        name="webgpu",
        discover=list_adapters,
        if_absent="no WebGPU adapter was found, which takes the `webgpu` extra and a GPU's driver",
        activate=_single_out,
        # A run returns before the GPU is done, unless its outputs are read back.
        output_memory="cpu",
    ),
    # The device outlives its sessions, so that each shader is compiled once.
    providers={PROVIDER: {"preserveDevice": "1"}},
    precisions=("fp16", "int8", "int4"),
    recipes=("fp16", *GPU_BLOCKS, STORAGE),
    fusions=COMMON_FUSIONS,
    quantizers=Quantizers(gathers=False),
    # ONNX Runtime's pull request 26769 lets all heads share a mask.
    first_releases={"MultiHeadAttention with input 5": "1.24"},
    remedy="install a newer driver for it",
)
