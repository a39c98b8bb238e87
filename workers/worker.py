"""A worker: it registers its device, and runs the jobs offered to it, one at a time."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from narrowcast.errors import DeviceError, ServerError
from narrowcast.service.backend import Backend, open_backend
from narrowcast.service.errors import StorageUnavailableError
from narrowcast.service.jobs import lifecycle
from narrowcast.service.jobs.notices import sending_notices
from narrowcast.service.jobs.routing import pool_of
from narrowcast.service.settings import Settings
from narrowcast.service.slots import occupy_slot
from narrowcast.service.storage.database import take_turn
from narrowcast.service.storage.schema import migrate
from narrowcast.service.storage.tables import JobRow, WorkerRow
from narrowcast.service.workers import registry
from narrowcast.targets import kind_of
from narrowcast.workers.attempt import Attempt
from narrowcast.workers.hardware import describe_worker, find_faults, parse_device, targets_on
from narrowcast.workers.upkeep import Upkeep

START_PATIENCE_SECONDS = 60

logger = logging.getLogger(__name__)


def run_worker(
    settings: Settings, device: str, labels: Sequence[str], stopping: threading.Event
) -> None:
    """Work until `stopping` is set, then hand back the job in hand."""
    device, deadline = parse_device(device), time.monotonic() + START_PATIENCE_SECONDS
    while not stopping.is_set():
        try:
            _start_and_work(settings, device, labels, stopping)
        except StorageUnavailableError as error:  # once started, a worker sits out any outage
            if time.monotonic() > deadline:
                raise
            logger.warning("cannot start yet: %s", error)
            stopping.wait(1)


def _start_and_work(
    settings: Settings, device: str, labels: Sequence[str], stopping: threading.Event
) -> None:
    migrate(settings, upgrade=False)
    with (
        occupy_slot(settings.home, f"worker-{device.replace(':', '')}") as slot,
        open_backend(settings) as backend,
        sending_notices(settings, backend.database),
    ):
        row = describe_worker(device, labels, slot.token)
        if kind_of(device).is_gpu:
            _probe_gpu(backend, row)
        Worker(backend, row, slot.scratch, stopping).run()


def _probe_gpu(backend: Backend, row: WorkerRow) -> None:
    """Register first, or a GPU job that arrives during the probe would be refused."""
    with backend.database.write() as session:
        if session.get(WorkerRow, row.id) is None:
            registry.check_in(session, row, gone=True)
    row.faults = find_faults(row.device)
    row.targets = [each.name for each in targets_on(row.device) if each.name not in row.faults]
    with backend.database.write() as session:
        take_turn(session, "submission")  # or a job could slip in between the fault and its check
        stored = session.get(WorkerRow, row.id)
        if stored is not None:
            # A worker that has worked before may do so again, and its jobs wait for that.
            stored.faults, stored.targets = row.faults, row.targets or stored.targets
        registry.fail_hopeless_jobs(session, backend.settings)
    if not row.targets:
        fault = next(iter(row.faults.values()))
        raise DeviceError(f"{row.device} ({row.hardware}) is not usable: {fault}")
    for target, fault in row.faults.items():
        logger.warning("cannot run %s: %s", target, fault, extra={"worker_id": row.id})


class Worker:
    def __init__(
        self, backend: Backend, row: WorkerRow, scratch: Path, stopping: threading.Event
    ) -> None:
        self._backend, self._row, self._scratch, self._stopping = backend, row, scratch, stopping
        self._busy = threading.Lock()

    def run(self) -> None:
        backend, row = self._backend, self._row
        with backend.database.write() as session:
            registry.check_in(session, row)
            registry.release_jobs(session, backend.settings, row.id, "its worker was restarted")
        upkeep = Upkeep(backend, row, self._busy)
        upkeep.beat()
        with backend.queue.consume(pool_of(row), row.id, self._take):
            logger.info("ready on %s: %s", row.device, row.hardware, extra={"worker_id": row.id})
            upkeep.run(self._stopping)
            with self._busy, suppress(ServerError), backend.database.write() as session:
                registry.check_in(session, row, gone=True)
        logger.info("stopped", extra={"worker_id": row.id})

    def _take(self, job_id: str) -> None:
        with self._busy:
            try:
                job = None if self._stopping.is_set() else self._claim(job_id)
            except ServerError as error:  # upkeep offers the job again
                logger.warning("%s", error, extra={"job_id": job_id})
                return
            if job is not None:
                folder = self._scratch / job.id
                Attempt(self._backend, self._row, job, folder, self._stopping).run()

    def _claim(self, job_id: str) -> JobRow | None:
        with self._backend.database.write() as session:
            # Else a worker that was taken for dead would lose this job too, on waking.
            registry.check_in(session, self._row)
            job = session.get(JobRow, job_id, with_for_update=True)
            fleet = registry.load_fleet(session, self._backend.settings)
            if job is None or job.status != "queued" or not fleet.may_run(self._row, job):
                return None
            lifecycle.start(session, job, self._row)
            return job
