"""Keeps the local workers of `narrowcast serve` running."""

import logging
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from narrowcast.service.subprocesses import describe_exit, module_command

_STOP_SECONDS = 20
_STABLE_SECONDS = 60
_MAX_PAUSE_SECONDS = 600

logger = logging.getLogger(__name__)


@contextmanager
def local_workers(home: Path, devices: Sequence[str]) -> Iterator[None]:
    """Run a worker per entry of `devices`. They stop when this process does, however it ends."""
    stopping = threading.Event()
    threads = [
        threading.Thread(target=_keep_running, args=(home, device, stopping)) for device in devices
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join()


def _keep_running(home: Path, device: str, stopping: threading.Event) -> None:
    options = ["--home", str(home), "--device", device, "--supervised"]
    pause = 0.0
    while not stopping.wait(pause):
        started = time.monotonic()
        code = _run([*module_command("narrowcast"), "worker", *options], stopping)
        if not stopping.is_set():
            # One that cannot start, such as on a GPU without CUDA's libraries, is tried ever less.
            failing = code > 0 and time.monotonic() - started < _STABLE_SECONDS
            pause = min(pause * 4 + 1, _MAX_PAUSE_SECONDS) if failing else 0.2
            logger.error(
                "the %s worker ended with %s: restarting it in %g s",
                *(device, describe_exit(code), pause),
            )


def _run(command: list[str], stopping: threading.Event) -> int:
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        while process.poll() is None and not stopping.wait(0.1):
            pass
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_STOP_SECONDS)  # closes its input, which stops it
        process.kill()
    return process.returncode
