"""Which workers exist, which are alive, and taking jobs from those that are not."""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.client.resources import WorkerState, WorkerStatus
from narrowcast.service.jobs import lifecycle
from narrowcast.service.jobs.routing import Fleet
from narrowcast.service.settings import Settings
from narrowcast.service.storage.database import clock, now
from narrowcast.service.storage.tables import JobRow, WorkerRow
from narrowcast.targets.cpu import CPU

FORGOTTEN_AFTER = timedelta(days=7)


def load_fleet(session: Session, settings: Settings) -> Fleet:
    """This is one statement, since every poll of an active job needs it."""
    rows = session.execute(sa.select(WorkerRow, clock(session))).all()
    time = max((time for _, time in rows), default=datetime.now(UTC))
    grace = timedelta(seconds=settings.worker_grace_seconds)
    return Fleet([worker for worker, _ in rows], time, grace)


def describe_workers(session: Session, fleet: Fleet) -> list[WorkerState]:
    running = session.execute(sa.select(JobRow.worker_id, JobRow.id).filter_by(status="running"))
    jobs = {row.worker_id: row.id for row in running}
    states = []
    for worker in fleet.workers:
        job_id = jobs.get(worker.id)
        status: WorkerStatus = "away" if fleet.is_away(worker) else "busy" if job_id else "idle"
        states.append(WorkerState(**vars(worker), status=status, job_id=job_id))
    return states


def check_in(session: Session, worker: WorkerRow, *, gone: bool = False) -> None:
    """Register the worker, or show that it is still alive."""
    time = now(session)
    worker.started_at = worker.started_at or time
    worker.last_seen_at, worker.gone = time, gone
    session.merge(worker)


def fail_hopeless_jobs(session: Session, settings: Settings) -> None:
    """End the queued jobs that would now be refused, such as those that came during a test."""
    needs_more = (JobRow.target != CPU.name) | JobRow.needs_export
    refusable = sa.select(JobRow).where(JobRow.status == "queued", needs_more)
    jobs = session.scalars(refusable.order_by(JobRow.id).with_for_update()).all()
    fleet = load_fleet(session, settings)  # after the jobs, or it could lack a new job's worker
    for job in jobs:
        if refusal := fleet.refusal(job):
            lifecycle.fail(session, job, "device", refusal)


def release_jobs(session: Session, settings: Settings, worker_id: str, reason: str) -> None:
    held = sa.select(JobRow).filter_by(status="running", worker_id=worker_id).with_for_update()
    for job in session.scalars(held).all():
        lifecycle.interrupt(session, job, reason, limit=settings.max_lost_workers)


def reap_dead_workers(session: Session, settings: Settings) -> list[str]:
    """Queue the jobs of workers that have stopped answering. Returns those workers' ids."""
    cutoff = now(session) - timedelta(seconds=settings.worker_grace_seconds)
    silent = sa.select(WorkerRow).where(~WorkerRow.gone, WorkerRow.last_seen_at < cutoff)
    dead = session.scalars(silent.with_for_update(skip_locked=True)).all()
    for worker in dead:
        worker.gone = True
    alive = sa.select(WorkerRow.id).where(~WorkerRow.gone)
    bereft = sa.select(JobRow).where(JobRow.status == "running", JobRow.worker_id.not_in(alive))
    for job in session.scalars(bereft.with_for_update(skip_locked=True)).all():
        reason = "its worker stopped answering"
        lifecycle.interrupt(session, job, reason, limit=settings.max_lost_workers)
    return [worker.id for worker in dead]


def forget_old_workers(session: Session) -> None:
    """Containers come and go. A GPU worker stays, or its jobs would be refused."""
    cutoff = now(session) - FORGOTTEN_AFTER
    session.execute(
        sa.delete(WorkerRow).where(
            WorkerRow.gone,
            WorkerRow.device == CPU.device_kind.name,
            WorkerRow.last_seen_at < cutoff,
        )
    )
