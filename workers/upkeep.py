"""What every worker does besides jobs: heartbeat, replace dead peers, mend the queue, sweep."""

import logging
import threading
import time
from collections.abc import Callable

import sqlalchemy as sa

from narrowcast.client.resources import ACTIVE_STATUSES
from narrowcast.errors import ServerError
from narrowcast.service.backend import Backend
from narrowcast.service.jobs.notices import forget_old_receivers
from narrowcast.service.jobs.routing import pool_of
from narrowcast.service.retention import delete_expired
from narrowcast.service.storage.tables import JobRow, WorkerRow
from narrowcast.service.workers import registry

SWEEP_SECONDS = 600

logger = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, backend: Backend, worker: WorkerRow, busy: threading.Lock) -> None:
        """`busy` is held while the worker has a job."""
        self._backend, self._worker, self._busy = backend, worker, busy
        self._grace = backend.settings.worker_grace_seconds
        self._healthy_since = self._last_beat = time.monotonic()

    def run(self, stopping: threading.Event) -> None:
        # Sweeping a large file takes longer than a heartbeat may.
        threading.Thread(target=self._sweep_until, args=(stopping,), daemon=True).start()
        while not stopping.wait(min(self._grace / 10, 3)):
            self._guarded(self.beat)

    def beat(self) -> None:
        with self._backend.database.write() as session:
            registry.check_in(session, self._worker)
        beat = time.monotonic()
        if beat - self._last_beat > self._grace / 2:
            self._healthy_since = beat
        self._last_beat = beat
        # After an outage every peer looks dead, until it has had time to beat again.
        if beat - self._healthy_since > self._grace:
            self._replace_dead_peers()
        self._release_forgotten_job()
        with self._backend.database.write() as session:
            registry.fail_hopeless_jobs(session, self._backend.settings)
        self._mend_offers()

    def _replace_dead_peers(self) -> None:
        with self._backend.database.write() as session:
            dead = registry.reap_dead_workers(session, self._backend.settings)
        for worker_id in dead:
            logger.warning("a worker stopped answering", extra={"worker_id": worker_id})
        self._backend.queue.recover(dead)

    def _release_forgotten_job(self) -> None:
        """A claim can commit although its answer is lost. The job then runs nowhere."""
        if self._busy.acquire(blocking=False):
            try:
                with self._backend.database.write() as session:
                    reason = "its worker lost touch with the database"
                    registry.release_jobs(session, self._backend.settings, self._worker.id, reason)
            finally:
                self._busy.release()

    def _mend_offers(self) -> None:
        """Offer this pool each queued job that it may run, and withdraw offers of ended jobs."""
        queue, pool = self._backend.queue, pool_of(self._worker)
        offers = queue.waiting_offers(pool)
        offered = set(offers.values())
        with self._backend.database.write() as session:
            fleet = registry.load_fleet(session, self._backend.settings)
            active = sa.select(JobRow).where(JobRow.status.in_(ACTIVE_STATUSES)).order_by(JobRow.id)
            jobs = {job.id: job for job in session.scalars(active)}
            for job in jobs.values():
                waits = job.status == "queued" and job.id not in offered
                if waits and fleet.may_run(self._worker, job):
                    queue.offer(session, job, pool)
        queue.prune(pool, [offer for offer, job_id in offers.items() if job_id not in jobs])

    def _sweep_until(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            self._guarded(self._sweep)
            self._guarded(lambda: delete_expired(self._backend, stopping))
            stopping.wait(SWEEP_SECONDS)

    def _sweep(self) -> None:
        self._backend.blobs.sweep()
        with self._backend.database.write() as session:
            registry.forget_old_workers(session)
            forget_old_receivers(session)

    def _guarded(self, chore: Callable[[], None]) -> None:
        """Every chore comes round again, so a fault in one must not end the worker."""
        try:
            chore()
        except ServerError as error:
            logger.warning("%s", error, extra={"worker_id": self._worker.id})
        except Exception:
            logger.exception("upkeep failed", extra={"worker_id": self._worker.id})
