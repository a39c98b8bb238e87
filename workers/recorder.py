"""Gathers a running job's progress, trials and log, and writes them in batches."""

import logging
import threading
from datetime import UTC, datetime

from narrowcast.report import Progress, Trial
from narrowcast.service.jobs.lifecycle import Claim
from narrowcast.service.storage.database import Database
from narrowcast.service.storage.tables import LogRow, TrialRow

MAX_LOG_LINES = 2000
MAX_LINE_LENGTH = 16_000

logger = logging.getLogger("narrowcast.job")


class Recorder:
    """Recording never waits for the database, so an outage does not hold up the search."""

    def __init__(self, database: Database, claim: Claim) -> None:
        self._database, self._claim = database, claim
        self._pending: list[Progress | Trial | tuple[datetime, str, str]] = []
        self._lines = 0
        self._flushing = threading.Lock()

    def record(self, event: Progress | Trial) -> None:
        self._pending.append(event)

    def log(self, level: int, message: str) -> None:
        self._lines += 1
        if self._lines > MAX_LOG_LINES:
            return
        if self._lines == MAX_LOG_LINES:
            level, message = logging.WARNING, "the log is full, and further lines are dropped"
        message = message[-MAX_LINE_LENGTH:]
        context = {"job_id": self._claim.job_id, "attempt": self._claim.attempt}
        logger.log(level, "%s", message, extra=context)
        self._pending.append((datetime.now(UTC), logging.getLevelName(level).lower(), message))

    def flush(self) -> None:
        """Raises `LostJobError` once the claim has lapsed, even with nothing to write."""
        with self._flushing:
            events = list(self._pending)
            if not events:
                with self._database.read() as session:
                    self._claim.job(session, lock=False)
                return
            with self._database.write() as session:
                job = self._claim.job(session)
                for event in events:
                    if isinstance(event, Progress):
                        job.stage, job.progress = event.stage, event.fraction
                        job.message = event.message
                    elif isinstance(event, Trial):
                        trial = event.model_dump(mode="json")
                        session.merge(TrialRow(job_id=job.id, number=event.number, trial=trial))
                    else:
                        time, level, message = event
                        session.add(LogRow(job_id=job.id, time=time, level=level, message=message))
            del self._pending[: len(events)]
