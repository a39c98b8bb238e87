"""Ask NVIDIA's driver for the GPUs that CUDA will see, without starting CUDA.

Only a machine without the driver or without a card has no GPU. Any other failure is an error, or a
job that was meant for a GPU would be emulated.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast.errors import DeviceError
from narrowcast.targets.base import Device

NVIDIA = 0x10DE
VISIBLE = "CUDA_VISIBLE_DEVICES"
PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True, kw_only=True)
class NvidiaGpu(Device):
    capability: tuple[int, int]
    """This is CUDA's compute capability, such as (8, 6)."""


def list_gpus() -> list[Device]:
    """Return the GPUs, numbered as CUDA numbers them in this process."""
    import pynvml

    setting = os.environ.get(VISIBLE)
    entries = None if setting is None else _entries(setting)
    if entries == []:
        return []
    try:
        pynvml.nvmlInit()
        return [_describe(index, *handles) for index, handles in enumerate(_visible(entries))]
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND or (
            error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_card()
        ):
            return []
        raise DeviceError(
            f"the NVIDIA driver cannot list its GPUs ({error}): repair it until `nvidia-smi` "
            f"works, or set {VISIBLE} to nothing to do without them"
        ) from None


def _entries(setting: str) -> list[str]:
    """Return the setting's numbers and UUIDs. CUDA stops at anything else, such as -1."""
    entries = [entry.strip() for entry in setting.split(",")]
    valid = [entry.isdecimal() or entry.startswith(("GPU-", "MIG-")) for entry in entries]
    return entries[: [*valid, False].index(False)]


def _visible(entries: list[str] | None) -> list[tuple[Any, Any]]:
    """Return the handle of each card, with that of its MIG instance or else its own again."""
    import pynvml

    found, count = [], pynvml.nvmlDeviceGetCount()
    for entry in entries or map(str, range(count)):
        if (handles := next(_named(entry, count), None)) is None:
            break
        found.append(handles)
    if entries and not found:
        raise DeviceError(
            f'{VISIBLE} names "{entries[0]}", but the NVIDIA driver has no such device among its '
            f"{count} GPUs: give a number or a UUID that `nvidia-smi -L` lists"
        )
    # A process gets one MIG instance, and no whole GPU beside it.
    return [(card, part) for card, part in found if part is not card][:1] or found


def _named(entry: str, count: int) -> Iterator[tuple[Any, Any]]:
    import pynvml

    # Other cards are not asked, so that a broken one does not take this one with it.
    for number in (n for n in range(count) if not entry.isdecimal() or n == int(entry)):
        card = pynvml.nvmlDeviceGetHandleByIndex(number)
        for part in _mig_instances(card) or [card]:
            uuids = map(pynvml.nvmlDeviceGetUUID, (card, part))
            if entry.isdecimal() or any(uuid.startswith(entry) for uuid in uuids):
                yield card, part


def _mig_instances(card: Any) -> list[Any]:
    import pynvml

    instances = []
    with suppress(pynvml.NVMLError):  # the card has no MIG
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(pynvml.NVMLError):  # the slot is empty, or another container's
                instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
    return instances


def _describe(index: int, card: Any, part: Any) -> NvidiaGpu:
    import pynvml

    memory = 0
    with suppress(pynvml.NVMLError):  # a GPU that shares the host's memory reports none
        memory = pynvml.nvmlDeviceGetMemoryInfo(part).total
    name, options = pynvml.nvmlDeviceGetName(part), {"device_id": str(index)}
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    return NvidiaGpu(index, name, memory, options, NVIDIA, capability=capability)


def _has_card() -> bool:
    return any(int(file.read_text(), 16) == NVIDIA for file in PCI_DEVICES.glob("*/vendor"))
