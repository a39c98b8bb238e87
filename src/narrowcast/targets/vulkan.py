"""Ask the Vulkan loader for its adapters, which are what WebGPU runs on under Linux.

ONNX Runtime lists the cards in the machine, whether or not they have a driver, and not by name.
"""

import ctypes
import struct
from typing import NamedTuple

INTEGRATED, SOFTWARE = 1, 4
"""These are values of Vulkan's VkPhysicalDeviceType."""
_MOST_ADAPTERS = 64


class Adapter(NamedTuple):
    vendor_id: int
    device_id: int
    kind: int
    name: str


def list_adapters() -> list[Adapter]:
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(_MOST_ADAPTERS)
    request = (ctypes.c_uint32 * 16)(1)  # a VkInstanceCreateInfo with nothing but its type
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
        return []
    handles, adapters = (ctypes.c_void_p * _MOST_ADAPTERS)(), []
    failed = loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
    for handle in handles[: 0 if failed else count.value]:
        properties = (ctypes.c_uint64 * 256)()  # room for a VkPhysicalDeviceProperties
        loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        vendor_id, device_id, kind, name = struct.unpack_from("8xIII256s", properties)
        adapters.append(Adapter(vendor_id, device_id, kind, name.partition(b"\0")[0].decode()))
    loader.vkDestroyInstance(instance, None)
    return adapters
