"""One attempt at a job: fetch its files, run it in a process, store what comes of it."""

import logging
import math
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from sqlalchemy.orm import Session

from narrowcast.client.resources import JobResult
from narrowcast.errors import ModelError, ServerError
from narrowcast.files import sniff
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.graph.folder import zipped_folder
from narrowcast.inputs.packing import write_zip
from narrowcast.inputs.saving import files_under
from narrowcast.service.backend import Backend
from narrowcast.service.errors import StorageUnavailableError
from narrowcast.service.jobs import lifecycle
from narrowcast.service.jobs.lifecycle import Claim, LostJobError
from narrowcast.service.storage.blobs import HashedFile
from narrowcast.service.storage.database import storage_faults
from narrowcast.service.storage.queries import noun
from narrowcast.service.storage.tables import DatasetRow, JobRow, ModelRow, UploadRow, WorkerRow
from narrowcast.service.subprocesses import describe_exit
from narrowcast.service.uploads.multipart import disk_name
from narrowcast.spec import Spec
from narrowcast.workers import messages
from narrowcast.workers.messages import Failed, Finished, Order
from narrowcast.workers.process import JobProcess
from narrowcast.workers.recorder import Recorder
from narrowcast.workers.shared_cache import SharedCache

WATCH_SECONDS = 0.2
STORAGE_PATIENCE_SECONDS = 600
_KILLED = (-9, -15)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Requeued:
    reason: str
    suspect: bool = False
    """The job itself may be the cause, so it counts towards `max_lost_workers`."""


Ending = Failed | Requeued | Literal["lost"]


class _EndedError(Exception):
    """Unwinds an attempt whose ending has been decided."""


class Attempt:
    def __init__(
        self,
        backend: Backend,
        worker: WorkerRow,
        job: JobRow,
        folder: Path,
        stopping: threading.Event,
    ) -> None:
        """`job` has just been started. Setting `stopping` hands it back."""
        self._backend, self._worker, self._job = backend, worker, job
        self._folder, self._stopping = folder, stopping
        self._claim = Claim(job.id, job.attempts)
        self._recorder = Recorder(backend.database, self._claim)
        self._cache = SharedCache(backend, job, folder, self._checkpoint)
        self._ending: Ending | None = None
        self._settled = threading.Event()

    def run(self) -> None:
        try:
            self._run_and_store()
        except _EndedError:
            pass
        except LostJobError:
            self._end("lost")
        except ServerError as error:
            self._end(Failed(code="storage", error=str(error)))
        except Exception as error:
            logger.exception("the attempt raised", extra={"job_id": self._job.id})
            self._end(Failed(code="internal", error=f"the worker failed: {error!r}"))
        self._cache.close()
        shutil.rmtree(self._folder, ignore_errors=True)  # first: the disk may be full
        self._backend.blobs.discard_failed_writes()
        with suppress(LostJobError):
            self._record_ending()

    def _run_and_store(self) -> None:
        with storage_faults(), ExitStack() as stack:
            (self._folder / "work").mkdir(parents=True)
            variables = self._backend.settings.job_variables
            process = JobProcess(self._folder, variables, self._log_output)
            stack.callback(process.close)
            watcher = threading.Thread(target=self._watch, args=(process,), name="watcher")
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(self._settled.set)
            process.send((order := self._prepare()).model_dump_json())
            self._store(self._follow(process), order)

    def _prepare(self) -> Order:
        job = self._job
        model, info = self._fetch(ModelRow, job.model_id)
        return Order(
            model=model,
            source=info.get("source"),
            tuned=self._fetch(ModelRow, job.tuned_model_id)[0] if job.tuned_model_id else None,
            data=self._fetch(DatasetRow, job.dataset_id)[0] if job.dataset_id else None,
            spec=Spec.model_validate(job.spec | {"quote_samples": True}),  # for the dashboard
            work_dir=self._folder / "work",
            device_index=int(self._worker.device.partition(":")[2] or 0),
        )

    def _fetch(self, table: type[UploadRow], upload_id: str | None) -> tuple[Path, dict[str, Any]]:
        """Return an upload's file and its summary."""

        def fetch() -> tuple[Path, dict[str, Any]]:
            with self._backend.database.read() as session:
                upload = session.get(table, upload_id)
            if upload is None:  # only the upload of a cancelled job can be deleted
                raise LostJobError
            path = self._folder / noun(table) / upload.id / disk_name(upload.file_name)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._backend.blobs.fetch(upload.sha256, path, self._checkpoint)
            return path, upload.info

        return self._patiently(fetch)

    def _follow(self, process: JobProcess) -> Finished:
        for event in process.events():
            match event:
                case messages.Progressed(progress=update) | messages.Tried(trial=update):
                    self._recorder.record(update)
                case messages.Logged():
                    self._recorder.log(event.level, event.message)
                case messages.CacheRequest(kind="fetch"):
                    process.send("true" if self._cache.fetch(event.key, event.path) else "false")
                case messages.CacheRequest():
                    self._cache.store(event.key, event.path)
                    process.send("true")
                case Finished():
                    return event
                case Failed():
                    self._end(event)
        self._end(_explain_exit(process.wait()))
        raise _EndedError

    def _pack(self, finished: Finished, order: Order) -> tuple[Path, bool]:
        """Return the job's download, and whether it is a model folder. A check's is its upload."""
        if finished.root is None:
            path = order.tuned
            assert path is not None
            return path, _is_zip(path) and zipped_folder(path, "", DEFAULT_LIMITS) is not None
        files = files_under(finished.root)
        if not finished.is_folder and len(files) == 1:
            return next(iter(files.values())), False
        write_zip(path := self._folder / "result.zip", files)
        return path, finished.is_folder

    def _store(self, finished: Finished, order: Order) -> None:
        asked = {"quote_samples": Spec.model_validate(self._job.spec).quote_samples}
        spec = finished.report.spec.model_copy(update=asked)
        report = finished.report.model_copy(update={"spec": spec})
        path, is_folder = self._pack(finished, order)
        file = HashedFile.of(path)
        result = JobResult(
            passed=report.passed,
            accepted=report.accepted,
            missed_limits=[limit.name for limit in report.limits if not limit.met],
            verdict=report.verdict,
            summary=report.summary,
            speedup=report.latency.speedup,
            size_ratio=report.size.ratio,
            emulated=report.emulated,
            format="zip" if _is_zip(path) else "onnx",
            is_folder=is_folder,
            sha256=file.sha256,
            size_bytes=file.size_bytes,
        )

        def link(session: Session) -> None:
            job = self._claim.job(session)
            self._settled.set()  # or the watcher would take success for a lost job
            lifecycle.succeed(session, job, report, result)

        self._patiently(self._recorder.flush)
        self._patiently(lambda: self._backend.blobs.put(file, link, self._checkpoint))

    def _record_ending(self) -> None:
        """Insists until it is written. A worker that stops first leaves the job to the others."""
        ending = self._ending
        while isinstance(ending, Failed | Requeued):
            try:
                self._recorder.flush()
                with self._backend.database.write() as session:
                    job = self._claim.job(session)
                    if isinstance(ending, Failed):
                        lifecycle.fail(session, job, ending.code, ending.error)
                    elif ending.suspect:
                        limit = self._backend.settings.max_lost_workers
                        lifecycle.interrupt(session, job, ending.reason, limit=limit)
                    else:
                        lifecycle.hand_back(session, job, ending.reason)
                return
            except ServerError as error:
                logger.warning("%s", error, extra={"job_id": self._job.id})
                if self._stopping.wait(1):
                    return

    def _watch(self, process: JobProcess) -> None:
        """Write the progress, and kill the process when the attempt must end."""
        deadline = time.monotonic() + self._backend.settings.max_job_seconds
        while not self._settled.wait(WATCH_SECONDS):
            ending = self._check_caps(process, deadline) or self._flush()
            if ending is not None and not self._settled.is_set():
                self._end(ending)
                process.kill()
                return

    def _check_caps(self, process: JobProcess, deadline: float) -> Ending | None:
        settings = self._backend.settings
        if self._stopping.is_set():
            return Requeued("its worker was stopped")
        if time.monotonic() > deadline:
            # A check runs on all of its samples, whatever its timeout.
            can_shorten = not self._job.is_check
            is_unlimited = (self._job.spec.get("timeout") or math.inf) >= settings.max_job_seconds
            remedy = "a `timeout` below that" if can_shorten and is_unlimited else "fewer samples"
            return Failed(
                code="time",
                error=f"the job passed its time cap of {settings.max_job_seconds:g} seconds: "
                f"give it {remedy}, or raise NARROWCAST_MAX_JOB_SECONDS",
            )
        cap = settings.max_job_memory_bytes
        if cap is not None and process.memory_bytes() > cap:
            return Failed(
                code="memory",
                error=f"the job passed its memory cap of {cap.human_readable(separator=' ')}: "
                "raise NARROWCAST_MAX_JOB_MEMORY_BYTES, or use a larger worker",
            )
        return None

    def _flush(self) -> Ending | None:
        try:
            self._recorder.flush()
        except LostJobError:
            return "lost"
        except ServerError:  # the heartbeat reports it, and the records keep
            pass
        return None

    def _patiently(self, action: Callable[[], Result]) -> Result:
        """Sit out a restart of the database or the blob store."""
        deadline = time.monotonic() + STORAGE_PATIENCE_SECONDS
        while True:
            self._checkpoint()
            try:
                return action()
            except StorageUnavailableError as error:
                if time.monotonic() > deadline:
                    raise
                logger.warning("%s", error, extra={"job_id": self._job.id})
                time.sleep(1)

    def _end(self, ending: Ending) -> None:
        """The first cause stands: what follows it is its effect."""
        self._ending = self._ending or ending

    def _checkpoint(self) -> None:
        if self._stopping.is_set():
            self._end(Requeued("its worker was stopped"))
        if self._ending is not None:
            raise _EndedError

    def _log_output(self, line: str) -> None:
        self._recorder.log(logging.WARNING, line)


def _is_zip(path: Path) -> bool:
    return sniff.is_zip(sniff.read_head(path, path.name, ModelError))


def _explain_exit(code: int) -> Ending:
    if code in _KILLED:  # by an operator, or by the kernel for want of memory
        return Requeued(f"its process was killed by {describe_exit(code)}", suspect=True)
    return Failed(
        code="crash",
        error=f"the job's process crashed with {describe_exit(code)}: its log has the stack",
    )
