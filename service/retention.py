"""Deletes what is older than the retention period and has no tag."""

import logging
import threading
from datetime import timedelta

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
        time = table.created_at if issubclass(table, UploadRow) else JobRow.finished_at
        with backend.database.read() as session:
            is_old = time < now(session) - timedelta(days=days)
            is_tagged = sa.exists().where(TagRow.owner_id == table.id)
            expired = session.scalars(sa.select(table.id).where(is_old, ~is_tagged)).all()
        for row_id in expired:
            if stopping.wait(_PAUSE_SECONDS):
                return
            if _delete(backend, table, row_id):
                logger.info("deleted %s %s after %g days", noun(table), row_id, days)


def _delete(backend: Backend, table: type[TaggedRow], row_id: str) -> bool:
    """The row is judged under its lock, since it may have gained a tag or a job meanwhile."""
    with backend.database.write() as session:
        match session.get(table, row_id, with_for_update=True):
            case JobRow(tags=[]) as job:
                files = [job.result_sha256] if job.result_sha256 else []
                delete_row(session, job)
            case UploadRow(tags=[]) as upload if not session.scalar(
                sa.select(sa.exists().where(uses(row_id)))
            ):
                files = drop_upload(session, upload)
            case _:
                return False
    backend.blobs.release(files)
    return True
