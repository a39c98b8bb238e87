"""Real `narrowcast serve` and `narrowcast worker` processes, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

NARROWCAST = [sys.executable, "-m", "narrowcast"]
Variables = Mapping[str, str] | None


def wait_for(condition: Callable, *, patience: float = 120):
    """The first true answer. `patience` only keeps a broken run from hanging."""
    deadline = time.monotonic() + patience
    while not (answer := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} never came true")
        time.sleep(0.1)
    return answer


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(variables: Variables = None) -> dict[str, str]:
    """Without the developer's own settings, which may name a database that matters."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("NARROWCAST_", "AWS_"))}
    return kept | {"CUDA_VISIBLE_DEVICES": ""} | dict(variables or {})


def run_command(*arguments, variables: Variables = None) -> subprocess.CompletedProcess:
    command = [*NARROWCAST, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(variables), capture_output=True, text=True, timeout=120
    )


class Process:
    """A command that runs until it is stopped. Its output goes to a file beside `home`."""

    def __init__(self, home: Path, *arguments, variables: Variables = None) -> None:
        self._log_path = home.with_name(f"{home.name}-{arguments[0]}-{time.time_ns()}.log")
        with self._log_path.open("w") as log:
            self.popen = psutil.Popen(
                [*NARROWCAST, *map(str, arguments), "--home", str(home)],
                stdout=log,
                stderr=log,
                env=environment(variables),
            )

    @property
    def log(self) -> str:
        return self._log_path.read_text()

    def wait_for_line(self, text: str) -> str:
        def line():
            assert self.popen.poll() is None, self.log
            return next((line for line in self.log.splitlines() if text in line), None)

        return wait_for(line)

    def job_process(self) -> psutil.Process:
        """Waits until a job has started."""

        def child():
            with suppress(psutil.NoSuchProcess):
                for each in self.popen.children(recursive=True):
                    if "narrowcast.workers.child" in each.cmdline():
                        return each
            return None

        return wait_for(child)

    def stop(self) -> int:
        self.popen.terminate()
        return self.popen.wait(60)

    def kill_all(self) -> None:
        """As a power cut would."""
        if self.popen.poll() is None:
            family = [self.popen, *self.popen.children(recursive=True)]
            for signal in (psutil.Process.suspend, psutil.Process.kill):
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        signal(member)
            self.popen.wait()
            wait_for(lambda: all(map(has_ended, family)))

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self.kill_all()


class Serve(Process):
    def __init__(self, home: Path, *, workers=1, port=0, variables: Variables = None) -> None:
        super().__init__(home, "serve", "--port", port, "--workers", workers, variables=variables)
        try:
            self.url = self.wait_for_line("Narrowcast is serving").split()[-1]
        except BaseException:
            self.kill_all()
            raise


class Worker(Process):
    def __init__(self, home: Path, *options: str, variables: Variables = None) -> None:
        super().__init__(home, "worker", *options, variables=variables)

    def wait_until_ready(self) -> None:
        self.wait_for_line("ready on")


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
