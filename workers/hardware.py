"""Describes the device that a worker serves."""

import hashlib
import multiprocessing
import re
import socket
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version

import psutil

from narrowcast.errors import DeviceError, InputError
from narrowcast.runtime.devices import cpu_name, list_gpus
from narrowcast.service.storage.tables import WorkerRow
from narrowcast.spec import TargetName


def parse_device(device: str) -> str:
    """`cpu` or `cuda:N`."""
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", device)
    if match is None:
        raise InputError(f"--device must be cpu or cuda:N, but it is {device!r}")
    return device if device == "cpu" else f"cuda:{int(match[1] or 0)}"


def describe_worker(device: str, labels: Sequence[str], token: str) -> WorkerRow:
    """A GPU worker starts without targets: `probe_targets` finds them."""
    host = socket.gethostname()
    worker = WorkerRow(
        # With the host's name, so that machines cloned from one disk image differ.
        id=hashlib.sha256(f"{host} {token}".encode()).hexdigest()[:24],
        host=host,
        device=device,
        labels=sorted(set(labels)),
        version=version("narrowcast"),
    )
    if device == "cpu":
        worker.hardware, worker.memory_bytes = cpu_name(), psutil.virtual_memory().total
        worker.targets = ["cpu"]
        return worker
    gpus = {f"cuda:{gpu.index}": gpu for gpu in list_gpus()}
    if device not in gpus:
        found = ", ".join(gpus) or "no NVIDIA GPU"
        raise DeviceError(
            f"there is no {device}, as this machine has {found}: run `narrowcast doctor`"
        )
    worker.hardware, worker.memory_bytes = gpus[device].name, gpus[device].memory_bytes
    worker.targets = []
    return worker


def probe_targets(device: str) -> list[TargetName]:
    """In another process, since CUDA keeps memory on the device until its process ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_check_gpu, int(device.removeprefix("cuda:"))).result()
        except BrokenProcessPool:
            raise DeviceError(f"testing {device} crashed: run `narrowcast doctor`") from None


def _check_gpu(index: int) -> list[TargetName]:
    from narrowcast.runtime.gpu_check import check_gpu

    return check_gpu(index)
