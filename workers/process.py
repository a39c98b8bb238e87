"""The worker's end of the process that runs a job."""

import os
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from narrowcast.service.subprocesses import child_environment, module_command, resident_bytes
from narrowcast.workers.messages import EVENTS, Event

# A job fills every core. The API and the heartbeat beside it must not queue behind that.
_NICENESS = 10


class JobProcess:
    def __init__(
        self, folder: Path, variables: Iterable[str], on_output: Callable[[str], None]
    ) -> None:
        """`on_output` gets each line that the process prints, such as a crash's stack."""
        self._process = subprocess.Popen(
            module_command("narrowcast.workers.child"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=child_environment(variables) | {"TMPDIR": str(folder)},
        )
        if hasattr(os, "setpriority"):  # before it starts threads, which inherit this
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + _NICENESS)
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._orders, self._events = self._process.stdin, self._process.stdout
        self._output = self._process.stderr
        self._reader = threading.Thread(target=self._read_output, args=(on_output,), daemon=True)
        self._reader.start()

    def send(self, line: str) -> None:
        with suppress(BrokenPipeError):  # it has died, which `events` will show
            self._orders.write(line.encode() + b"\n")
            self._orders.flush()

    def events(self) -> Iterator[Event]:
        """Ends when the process does."""
        for line in self._events:
            if line.endswith(b"\n"):  # else it died in mid-sentence
                yield EVENTS.validate_json(line)

    def memory_bytes(self) -> int:
        return resident_bytes(self._process.pid)

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int:
        code = self._process.wait()
        self._reader.join(timeout=5)
        return code

    def close(self) -> None:
        self.kill()
        self.wait()
        self._events.close()
        with suppress(BrokenPipeError):
            self._orders.close()

    def _read_output(self, on_output: Callable[[str], None]) -> None:
        with self._output:
            for line in self._output:
                if text := line.decode(errors="replace").rstrip():
                    on_output(text)
