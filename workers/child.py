"""The process that runs one job. It sees files and its worker's pipes, but no database."""

import gc
import logging
import os
import queue
import signal
import sys
import threading
from pathlib import Path

from narrowcast.errors import DeviceError, InputError, ResourceError
from narrowcast.errors.exhaustion import explain_exhaustion
from narrowcast.pipeline.job import Job
from narrowcast.workers.messages import (
    CacheRequest,
    Event,
    Failed,
    Finished,
    Logged,
    Order,
    Progressed,
    Tried,
)

logger = logging.getLogger("narrowcast")


class Pipes:
    """The link to the worker, which also serves as the search's cache."""

    def __init__(self) -> None:
        # Whatever native code prints must go to the log, not among the events.
        self._events = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.RLock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, event: Event) -> None:
        with self._lock:
            self._events.write(event.model_dump_json().encode() + b"\n")
            self._events.flush()

    def receive(self) -> bytes:
        return self._lines.get()

    def fetch(self, key: str, destination: Path) -> bool:
        return self._ask(CacheRequest(kind="fetch", key=key, path=destination))

    def store(self, key: str, source: Path) -> None:
        self._ask(CacheRequest(kind="store", key=key, path=source))

    def _ask(self, request: CacheRequest) -> bool:
        with self._lock:
            self.send(request)
            return self.receive().strip() == b"true"

    def _listen(self) -> None:
        for line in sys.stdin.buffer:
            self._lines.put(line)
        os._exit(1)  # the worker has died, and nobody wants the result


class _Forwarder(logging.Handler):
    def __init__(self, pipes: Pipes) -> None:
        super().__init__()
        self._pipes = pipes

    def emit(self, record: logging.LogRecord) -> None:
        self._pipes.send(Logged(level=record.levelno, message=_encodable(self.format(record))))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


@explain_exhaustion()
def _run(pipes: Pipes) -> Finished:
    # This takes seconds, during which the worker fetches the files.
    gc.disable()
    from narrowcast.pipeline.check import run_check
    from narrowcast.pipeline.tune import run_tune

    gc.freeze()  # libraries are never garbage, and each full collection would walk them
    gc.enable()
    job = Job(
        **dict(Order.model_validate_json(pipes.receive())),
        cache=pipes,
        on_progress=lambda progress: pipes.send(Progressed(progress=progress)),
        on_trial=lambda trial: pipes.send(Tried(trial=trial)),
    )
    if job.tuned is not None:
        return Finished(report=run_check(job))
    outcome = run_tune(job)
    return Finished(report=outcome.report, root=outcome.root, is_folder=outcome.is_folder)


def _explain(error: Exception) -> Failed:
    text = _encodable(str(error))
    if isinstance(error, InputError):
        return Failed(code="bad_input", error=text)
    if isinstance(error, DeviceError):
        return Failed(code="device", error=text)
    if isinstance(error, ResourceError):
        if error.resource == "storage":  # the worker chooses the folder, and not the job's user
            text = "the worker's disk is full: free some space and retry"
        return Failed(code=error.resource, error=text)
    logger.error("the search raised", exc_info=error)
    return Failed(
        code="internal", error=f"{type(error).__name__}: {text} (the job's log has the traceback)"
    )


def main() -> None:
    # These may reach a whole process group. The worker decides what they mean for the job.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipes = Pipes()
    logging.basicConfig(handlers=[_Forwarder(pipes)], format="%(message)s")
    logger.setLevel(logging.INFO)
    try:
        pipes.send(_run(pipes))
    except Exception as error:
        pipes.send(_explain(error))
    os._exit(0)  # a normal exit would wait for the thread that holds standard input


if __name__ == "__main__":
    main()
