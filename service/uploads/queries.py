"""Listing and deleting models and datasets."""

import sqlalchemy as sa

from narrowcast.client.resources import ACTIVE_STATUSES, Page, Upload
from narrowcast.service.backend import Backend
from narrowcast.service.errors import ConflictError
from narrowcast.service.storage.queries import find, list_newest, noun
from narrowcast.service.storage.tables import CacheRow, JobRow, UploadRow


def list_uploads(
    backend: Backend, table: type[UploadRow], sha256: str | None, limit: int, cursor: str | None
) -> Page[Upload]:
    with backend.database.read() as session:
        rows, next_cursor = list_newest(session, table, limit, cursor, sha256=sha256)
    items = [Upload.model_validate(row, from_attributes=True) for row in rows]
    return Page[Upload](items=items, next_cursor=next_cursor)


def delete_upload(backend: Backend, table: type[UploadRow], upload_id: str) -> None:
    """Finished jobs keep their results. What was cached from the upload goes with it."""
    refers = {f"{noun(table)}_id": upload_id}
    with backend.database.write() as session:
        upload = find(session, table, upload_id, lock=True)
        inputs = JobRow.model_id, JobRow.tuned_model_id, JobRow.dataset_id
        uses = sa.or_(*(column == upload_id for column in inputs))
        active = sa.select(JobRow).where(uses, JobRow.status.in_(ACTIVE_STATUSES))
        if job := session.scalar(active.limit(1)):
            raise ConflictError(
                f"job {job.id} is {job.status} and uses this {noun(table)}: "
                "wait for it, or cancel it"
            )
        cached = session.scalars(sa.select(CacheRow.sha256).filter_by(**refers)).all()
        session.delete(upload)
    backend.blobs.release([upload.sha256, *cached])
