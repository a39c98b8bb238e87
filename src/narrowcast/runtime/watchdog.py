"""Stop runs that do not end by themselves, on Ctrl-C or after the job's timeout.

Python can raise nothing in a thread that is inside ONNX Runtime. So another thread watches, and
sets the flag that ONNX Runtime reads before each node.
"""

import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

import onnxruntime as ort

from narrowcast.errors import ResourceError

T = TypeVar("T")
FATAL_ONLY = 4  # failures arrive as exceptions, so ONNX Runtime's log would only repeat them
_LEAST_SECONDS, _TIMES_THE_LONGEST = 3.0, 10
"""After the timeout a run may last this long, or so many times the longest that has finished."""
_LOOK_SECONDS = 0.1


class RunStoppedError(ResourceError):
    """A run was still going after the timeout, and seemed to have no end."""


class Watchdog:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout or math.inf
        self._deadline = time.monotonic() + self._timeout
        self._patience = _LEAST_SECONDS
        self._starts: dict[int, float] = {}
        self._options = _run_options()
        self.heard = b""
        """These are the numbers of the signals that have arrived."""

    def allow_overtime(self) -> None:
        """Let runs go on after a stop, each for as long as the timeout itself."""
        self._patience = max(self._patience, self._timeout)
        if self._options.terminate:
            self._options = _run_options()

    def run(self, call: Callable[[ort.RunOptions], T]) -> T:
        options, thread = self._options, threading.get_ident()
        self._starts[thread] = start = time.monotonic()
        try:
            result = call(options)
        except Exception:
            if not options.terminate:
                raise
            raise RunStoppedError(
                f"a run of the model had not ended after the timeout of {self._timeout:g} s, and "
                "was stopped: check that each Loop ends on this data, or raise the timeout",
                "time",
            ) from None
        finally:
            del self._starts[thread]
        self._patience = max(self._patience, _TIMES_THE_LONGEST * (time.monotonic() - start))
        return result

    def watch(self, signals: socket.socket) -> None:
        """Stop all runs when one is overdue or the user interrupts, until `signals` ends."""
        while True:
            if select.select([signals], [], [], _LOOK_SECONDS)[0]:
                if not (number := signals.recv(1)):
                    break
                self.heard += number
                if signal.getsignal(number[0]) is signal.default_int_handler:
                    self._options.terminate = True
            now = time.monotonic()
            oldest = min(self._starts.copy().values(), default=now)
            if now > self._deadline and now - oldest > self._patience:
                self._options.terminate = True
        self._options.terminate = True  # a job that has failed may have left runs behind


_WATCHDOG: ContextVar[Watchdog | None] = ContextVar("watchdog", default=None)


@contextmanager
def watch_runs(timeout: float | None) -> Iterator[Watchdog]:
    """Watch the runs of this thread, and of the tasks that it gives to `parallel_map`."""
    watchdog, (reader, writer) = Watchdog(timeout), socket.socketpair()
    thread = threading.Thread(target=watchdog.watch, args=(reader,), name="watchdog", daemon=True)
    is_main = threading.current_thread() is threading.main_thread()
    with reader, writer:
        thread.start()
        writer.setblocking(False)
        # A signal's handler waits for the main thread, but this is written as the signal arrives.
        earlier = signal.set_wakeup_fd(writer.fileno()) if is_main else -1
        token = _WATCHDOG.set(watchdog)
        try:
            yield watchdog
        finally:
            if is_main:
                signal.set_wakeup_fd(earlier)
            _WATCHDOG.reset(token)
            writer.shutdown(socket.SHUT_WR)
            thread.join()
            with suppress(OSError):  # the caller's event loop, if it has one, waits for these
                os.write(earlier, watchdog.heard)


def watched(call: Callable[[ort.RunOptions], T]) -> T:
    """Make one run with the options by which the job's watchdog can stop it."""
    watchdog = _WATCHDOG.get()
    return call(_run_options()) if watchdog is None else watchdog.run(call)


def _run_options() -> ort.RunOptions:
    options = ort.RunOptions()
    options.log_severity_level = FATAL_ONLY
    return options
