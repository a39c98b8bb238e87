"""Every change of a job's status. Each takes a row that its transaction has locked."""

import json
import logging
import math
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from narrowcast.client.resources import ErrorCode, JobResult, JobState, JobStatus
from narrowcast.report import Report
from narrowcast.service.errors import ConflictError
from narrowcast.service.storage.database import now
from narrowcast.service.storage.tables import (
    JobRow,
    JobTotalRow,
    LogRow,
    NoticeRow,
    ReceiverRow,
    ReportRow,
    TrialRow,
    WorkerRow,
)

DURATION_BUCKETS = (1.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0, 14400.0, math.inf)
_LONGEST_ERROR = 4000

logger = logging.getLogger(__name__)


class LostJobError(Exception):
    """The job was cancelled, or handed to another worker."""


@dataclass(frozen=True)
class Claim:
    """The right to write to a job. It lapses for good when the job leaves this attempt."""

    job_id: str
    attempt: int

    def job(self, session: Session, *, lock: bool = True) -> JobRow:
        job = session.get(JobRow, self.job_id, with_for_update=lock)
        if job is None or job.status != "running" or job.attempts != self.attempt:
            raise LostJobError
        return job


def note(session: Session, job: JobRow, message: str, level: int = logging.INFO) -> None:
    """Write to the job's log, and to this process's."""
    level_name = logging.getLevelName(level).lower()
    session.add(LogRow(job_id=job.id, time=now(session), level=level_name, message=message))
    logger.log(level, "%s", message, extra={"job_id": job.id, "attempt": job.attempts})


def start(session: Session, job: JobRow, worker: WorkerRow) -> None:
    job.status, job.worker_id, job.started_at = "running", worker.id, now(session)
    job.attempts += 1
    job.message = "starting"
    note(session, job, f"attempt {job.attempts} started on {worker.hardware} at {worker.host}")


def hand_back(session: Session, job: JobRow, reason: str) -> None:
    job.status, job.worker_id, job.started_at = "queued", None, None
    job.stage, job.progress, job.message = None, 0.0, ""
    session.execute(sa.delete(TrialRow).filter_by(job_id=job.id))
    note(session, job, f"queued again: {reason}", logging.WARNING)


def interrupt(session: Session, job: JobRow, reason: str, *, limit: int) -> None:
    """Hand back a job that may itself be the cause, so not for ever."""
    job.lost_workers += 1
    if job.lost_workers < limit:
        hand_back(session, job, reason)
        return
    error = (
        f"the job was cut off {job.lost_workers} times, last because {reason}: "
        "it may need more memory than the machine has"
    )
    fail(session, job, "workers_lost", error)


def succeed(session: Session, job: JobRow, report: Report, result: JobResult) -> None:
    if report.metrics and report.verdict != "unverified":
        main = report.metrics[0]
        figures = {"metric": main.name, "loss": main.loss, "tolerance": main.tolerance}
        result = result.model_copy(update=figures)
    job.result, job.result_sha256 = result.model_dump(mode="json"), result.sha256
    job.progress = 1.0
    session.add(ReportRow(job_id=job.id, report=report.model_dump(mode="json")))
    for trial in report.trials:
        session.merge(TrialRow(job_id=job.id, number=trial.number, trial=trial.model_dump()))
    note(session, job, f"succeeded: {report.summary}")
    _finish(session, job, "succeeded")


def fail(session: Session, job: JobRow, code: ErrorCode, error: str) -> None:
    error = error[:_LONGEST_ERROR]  # it may quote the model, and is in every list and notice
    job.error_code, job.error = code, error
    note(session, job, f"failed: {error}", logging.ERROR)
    _finish(session, job, "failed")


def cancel(session: Session, job: JobRow) -> None:
    """The job is cancelled from this commit on. Its worker notices, and kills the process."""
    if job.status in ("succeeded", "failed"):
        raise ConflictError(f"job {job.id} has already {job.status}, so there is nothing to cancel")
    if job.status != "cancelled":
        note(session, job, "cancelled")
        _finish(session, job, "cancelled")


def _finish(session: Session, job: JobRow, status: JobStatus) -> None:
    finished = now(session)
    job.status, job.finished_at, job.message = status, finished, ""
    seconds = max((finished - (job.started_at or finished)).total_seconds(), 0)
    bucket = next(bound for bound in DURATION_BUCKETS if seconds <= bound)
    dialect: Any = sqlite if session.get_bind().dialect.name == "sqlite" else postgresql
    session.execute(
        dialect.insert(JobTotalRow)
        .values(status=status, up_to_seconds=bucket, jobs=1, seconds=seconds)
        .on_conflict_do_update(
            index_elements=["status", "up_to_seconds"],
            set_={"jobs": JobTotalRow.jobs + 1, "seconds": JobTotalRow.seconds + seconds},
        )
    )
    _announce(session, job)


def _announce(session: Session, job: JobRow) -> None:
    """Store a notice for each receiver, whichever process knows its address."""
    for receiver_id in session.scalars(sa.select(ReceiverRow.id)).all():
        state = JobState.model_validate(job, from_attributes=True)
        data = state.model_dump(mode="json", exclude={"spec"})  # which can hold a whole plan
        event = {"type": f"job.{job.status}", "timestamp": data["finished_at"], "data": data}
        body = json.dumps(event, separators=(",", ":"))
        session.add(
            NoticeRow(job_id=job.id, receiver_id=receiver_id, body=body, due_at=job.finished_at)
        )
