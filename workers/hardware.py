"""Finds and describes the devices that workers serve."""

import hashlib
import logging
import multiprocessing
import re
import socket
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version

from narrowcast.errors import DeviceError, InputError
from narrowcast.service.storage.tables import WorkerRow
from narrowcast.targets import DEVICE_KINDS, TARGETS, kind_of
from narrowcast.targets.base import Device, DeviceKind, Target

logger = logging.getLogger(__name__)


def parse_device(address: str) -> str:
    """Check a `--device`, and give a GPU without a number the first."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,3}))?", address)
    kind = DEVICE_KINDS.get(match[1]) if match else None
    if match is None or kind is None or (match[2] and not kind.is_gpu):
        forms = " or ".join(each.address("N") for each in DEVICE_KINDS.values())
        raise InputError(f"--device must be {forms}, but it is {address!r}")
    return kind.address(int(match[2] or 0))


def describe_worker(address: str, labels: Sequence[str], token: str) -> WorkerRow:
    """A GPU worker starts without targets, since `probe_targets` must prove them first."""
    host, device = socket.gethostname(), _find_device(address)
    return WorkerRow(
        # With the host's name, so that machines cloned from one disk image differ.
        id=hashlib.sha256(f"{host} {token}".encode()).hexdigest()[:24],
        host=host,
        device=address,
        hardware=device.name,
        memory_bytes=device.memory_bytes,
        labels=sorted(set(labels)),
        targets=[target.name for target in _targets_on(address) if not target.needs_gpu],
        version=version("narrowcast"),
    )


def gpus_to_serve() -> list[str]:
    """One address for each hardware GPU. A later kind takes only what no earlier one can run."""
    served: dict[str, int] = {}
    kinds = [kind for kind in DEVICE_KINDS.values() if kind.is_gpu]
    for number, kind in enumerate(kinds):
        earlier = dict(served)
        for gpu in _hardware_of(kind):
            same_maker = [address for address in earlier if earlier[address] == gpu.vendor_id]
            is_hidden = any(other.hides(gpu) for other in kinds[:number])
            if not is_hidden and not any(map(_works, same_maker)):
                served[kind.address(gpu.index)] = gpu.vendor_id
    return list(served)


def probe_targets(address: str) -> list[str]:
    """The targets that run on a GPU. Raises `DeviceError` if none does."""
    # In another process, since a driver may crash it, and keeps device memory until it ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_working_targets, address).result()
        except BrokenProcessPool:
            raise DeviceError(f"testing {address} crashed: run `narrowcast doctor`") from None


def _hardware_of(kind: DeviceKind) -> list[Device]:
    try:
        return [gpu for gpu in kind.discover() if not gpu.is_software]
    except DeviceError as error:  # the other workers can still serve
        logger.error("%s", error)
        return []


def _works(address: str) -> bool:
    try:
        return bool(probe_targets(address))
    except DeviceError:
        return False


def _working_targets(address: str) -> list[str]:
    from narrowcast.runtime.diagnosis import check_gpu

    gpu = _find_device(address)
    findings = [check_gpu(target, gpu) for target in _targets_on(address)]
    if not (ready := [finding.target for finding in findings if finding.state == "ready"]):
        raise DeviceError(f"{findings[0].device} is not usable: {findings[0].detail}")
    return ready


def _targets_on(address: str) -> list[Target]:
    return [target for target in TARGETS.values() if target.device_kind is kind_of(address)]


def _find_device(address: str) -> Device:
    kind = kind_of(address)
    devices = {kind.address(device.index): device for device in kind.discover()}
    if address not in devices:
        found = f"this machine has {', '.join(devices)}" if devices else kind.if_absent
        raise DeviceError(f"there is no {address}, as {found}: run `narrowcast doctor`")
    return devices[address]
