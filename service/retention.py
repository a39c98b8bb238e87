"""Deletes what is older than the retention period and has no tag."""

import logging
import threading
from datetime import datetime, timedelta

import sqlalchemy as sa

from narrowcast.service.backend import Backend
from narrowcast.service.storage.database import now
from narrowcast.service.storage.queries import delete_row, noun
from narrowcast.service.storage.tables import (
    DatasetRow,
    JobRow,
    ModelRow,
    TaggedRow,
    TagRow,
    UploadRow,
)
from narrowcast.service.uploads.queries import drop_upload, uses

# On SQLite, deleting without a break would keep every other writer out.
_PAUSE_SECONDS = 0.02

logger = logging.getLogger(__name__)


def delete_expired(backend: Backend, stopping: threading.Event) -> None:
    """Jobs go first, since a model or a dataset stays for as long as any job uses it."""
    if (days := backend.settings.retention_days) is None:
        return
    for table in (JobRow, ModelRow, DatasetRow):
        with backend.database.read() as session:
            is_expired = _is_expired(table, now(session) - timedelta(days=days))
            expired = session.scalars(sa.select(table.id).where(is_expired)).all()
        for row_id in expired:
            if stopping.wait(_PAUSE_SECONDS):
                return
            if _delete(backend, table, row_id, is_expired):
                logger.info("deleted %s %s after %g days", noun(table), row_id, days)


def _is_expired(table: type[TaggedRow], cutoff: datetime) -> sa.ColumnElement[bool]:
    is_untagged = ~sa.exists().where(TagRow.owner_id == table.id)
    if not issubclass(table, UploadRow):
        return is_untagged & (JobRow.finished_at < cutoff)
    is_old = sa.func.coalesce(table.used_at, table.created_at) < cutoff
    return is_untagged & is_old & ~sa.exists().where(uses(table.id))


def _delete(
    backend: Backend, table: type[TaggedRow], row_id: str, is_expired: sa.ColumnElement[bool]
) -> bool:
    """The row is judged again under its lock, since it may have been tagged or used meanwhile."""
    with backend.database.write() as session:
        row = session.get(table, row_id, with_for_update=True)
        if not session.scalar(sa.select(table.id).where(table.id == row_id, is_expired)):
            return False
        if isinstance(row, UploadRow):
            files = drop_upload(session, row)
        else:
            assert isinstance(row, JobRow)
            files = [row.result_sha256] if row.result_sha256 else []
            delete_row(session, row)
    backend.blobs.release(files)
    return True
