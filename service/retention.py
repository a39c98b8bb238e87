"""Deletes old drafts, and what is older than the retention period and has no tag."""

import logging
import math
import threading
from datetime import datetime, timedelta

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.service.backend import Backend
from narrowcast.service.jobs.subject import Subject
from narrowcast.service.settings import Settings
from narrowcast.service.storage.database import now, take_turn
from narrowcast.service.storage.queries import delete_row, noun
from narrowcast.service.storage.tables import (
    DRAFT,
    DatasetRow,
    JobRow,
    ModelRow,
    SweepRow,
    TaggedRow,
    TagRow,
    UploadRow,
)
from narrowcast.service.uploads.queries import drop_upload, uses

_DRAFT_DAYS = 7
_LAPSE = timedelta(hours=1)
"""A period no longer holds once other workers have swept for this long without it."""
# On SQLite, deleting without a break would keep every other writer out.
_PAUSE_SECONDS = 0.02

logger = logging.getLogger(__name__)


def delete_expired(backend: Backend, stopping: threading.Event) -> None:
    """Jobs go first, since a model or a dataset stays for as long as any job uses it."""
    days = backend.settings.retention_days
    with backend.database.write() as session:
        take_turn(session, "sweep")
        started = now(session)
        session.merge(SweepRow(days=days or math.inf, swept_at=started))
        session.execute(sa.delete(SweepRow).where(SweepRow.swept_at < started - _LAPSE))

    def sweep(table: type[TaggedRow], period: float, *only: sa.ColumnElement[bool]) -> None:
        is_expired = sa.and_(_is_expired(table, started - timedelta(days=period)), *only)
        with backend.database.read() as session:
            expired = session.scalars(sa.select(table.id).where(is_expired)).all()
        for row_id in expired:
            if stopping.wait(_PAUSE_SECONDS):
                return
            if title := _delete(backend, table, row_id, is_expired):
                logger.info("deleted %s %s (%s) after %g days", noun(table), row_id, title, period)

    for uploads in (ModelRow, DatasetRow):
        sweep(uploads, _DRAFT_DAYS, uploads.version == DRAFT)
    if days is not None:
        for table in (JobRow, ModelRow, DatasetRow):
            sweep(table, days)


def retention_period(session: Session, settings: Settings) -> timedelta | None:
    """Return the shortest period that this process or any worker has."""
    swept = session.scalar(sa.select(sa.func.min(SweepRow.days)))
    days = min(swept or math.inf, settings.retention_days or math.inf)
    return timedelta(days=days) if math.isfinite(days) else None


def job_expiry(job: JobRow, period: timedelta | None) -> datetime | None:
    return job.finished_at + period if period and job.finished_at and not job.tags else None


def upload_expiry(session: Session, upload: UploadRow, period: timedelta | None) -> datetime | None:
    """An upload goes no sooner than the last of its jobs."""
    last_use = upload.used_at or upload.created_at
    if upload.is_draft:
        return last_use + min(period or timedelta.max, timedelta(days=_DRAFT_DAYS))
    if period is None or upload.tags:
        return None
    is_kept = JobRow.finished_at.is_(None) | _is_tagged(JobRow)
    if session.scalar(sa.select(JobRow.id).where(uses(upload.id), is_kept).limit(1)):
        return None
    last_end = session.scalar(sa.select(sa.func.max(JobRow.finished_at)).where(uses(upload.id)))
    return max(last_use, last_end or last_use) + period


def _is_tagged(table: type[TaggedRow]) -> sa.ColumnElement[bool]:
    return sa.exists().where(TagRow.owner_id == table.id)


def _is_expired(table: type[TaggedRow], cutoff: datetime) -> sa.ColumnElement[bool]:
    if not issubclass(table, UploadRow):
        return ~_is_tagged(table) & (JobRow.finished_at < cutoff)
    is_old = sa.func.coalesce(table.used_at, table.created_at) < cutoff
    return ~_is_tagged(table) & is_old & ~sa.exists().where(uses(table.id))


def _delete(
    backend: Backend, table: type[TaggedRow], row_id: str, is_expired: sa.ColumnElement[bool]
) -> str | None:
    """Return the name and version of what was deleted.

    The row is judged again under its lock, since it may have been tagged or used meanwhile.
    """
    with backend.database.write() as session:
        row = session.get(table, row_id, with_for_update=True)
        if not session.scalar(sa.select(table.id).where(table.id == row_id, is_expired)):
            return None
        if isinstance(row, UploadRow):
            title = f"{row.name}, a draft" if row.is_draft else f"{row.name} v{row.version}"
            files = drop_upload(session, row)
        else:
            assert isinstance(row, JobRow)
            title = Subject.of(row).title
            files = [row.result_sha256] if row.result_sha256 else []
            delete_row(session, row)
    backend.blobs.release(files)
    return title
