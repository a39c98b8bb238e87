"""Finds and describes the devices that workers serve."""

import hashlib
import multiprocessing
import re
import socket
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version

from narrowcast.errors import DeviceError, InputError
from narrowcast.export import can_export
from narrowcast.service.storage.tables import WorkerRow
from narrowcast.targets import DEVICE_KINDS, TARGETS, kind_of
from narrowcast.targets.base import Device, DeviceKind, Target


def parse_device(address: str) -> str:
    """Check a `--device`, and give a GPU without a number the first."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,3}))?", address)
    kind = DEVICE_KINDS.get(match[1]) if match else None
    if match is None or kind is None or (match[2] and not kind.is_gpu):
        forms = " or ".join(each.address("N") for each in DEVICE_KINDS.values())
        raise InputError(f"--device must be {forms}, but it is {address!r}")
    return kind.address(int(match[2] or 0))


def describe_worker(address: str, labels: Sequence[str], token: str) -> WorkerRow:
    """A GPU worker starts without targets, since `find_faults` must test them first."""
    listed = _listed(kind_of(address), int(address.partition(":")[2] or 0))
    host, device = socket.gethostname(), _find_device(address, listed)
    return WorkerRow(
        # With the host's name, so that machines cloned from one disk image differ.
        id=hashlib.sha256(f"{host} {token}".encode()).hexdigest()[:24],
        host=host,
        device=address,
        hardware=device.name,
        memory_bytes=device.memory_bytes,
        labels=sorted(set(labels)),
        targets=[
            t.name for t in targets_on(address) if not t.needs_gpu and not t.why_not_installed()
        ],
        can_export=can_export(),
        faults={},
        version=version("narrowcast"),
    )


def gpus_to_serve() -> list[str]:
    """One address for each hardware GPU. A later kind takes only what no earlier one can run."""
    served: dict[str, int] = {}
    kinds = [kind for kind in DEVICE_KINDS.values() if kind.is_gpu]
    for number, kind in enumerate(kinds):
        earlier = dict(served)
        for gpu in (each for each in _listed(kind) if not each.is_software):
            same_maker = [address for address in earlier if earlier[address] == gpu.vendor_id]
            is_hidden = any(other.hides(gpu) for other in kinds[:number])
            if not is_hidden and not any(map(_works, same_maker)):
                served[kind.address(gpu.index)] = gpu.vendor_id
    return list(served)


def find_faults(address: str) -> dict[str, str]:
    """Test each target on a GPU, and return the reasons of those that do not run."""
    # In another process, since a driver may crash it, and keeps device memory until it ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_test_targets, address).result()
        except DeviceError as error:
            fault = str(error)
        except BrokenProcessPool:
            fault = f"testing {address} crashed: run `narrowcast doctor`"
    return {target.name: fault for target in targets_on(address)}


def targets_on(address: str) -> list[Target]:
    return [target for target in TARGETS.values() if target.device_kind is kind_of(address)]


def _works(address: str) -> bool:
    return len(find_faults(address)) < len(targets_on(address))


def _test_targets(address: str) -> dict[str, str]:
    from narrowcast.backends.diagnosis import check_device

    gpu = _find_device(address, kind_of(address).discover())
    findings = [check_device(target, gpu) for target in targets_on(address)]
    return {finding.target: finding.detail for finding in findings if finding.state != "ready"}


def _listed(kind: DeviceKind, index: int = 0) -> list[Device]:
    """A driver that fails may well have a GPU. Its worker registers, to tell jobs the reason."""
    try:
        return kind.discover()
    except DeviceError:
        return [Device(index, "an unknown GPU")]


def _find_device(address: str, listed: list[Device]) -> Device:
    kind = kind_of(address)
    devices = {kind.address(device.index): device for device in listed}
    if address not in devices:
        found = f"this machine has {', '.join(devices)}" if devices else kind.if_absent
        raise DeviceError(f"there is no {address}, as {found}: run `narrowcast doctor`")
    return devices[address]
