"""Listing, naming, tagging and deleting models and datasets."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, Session

from narrowcast.client.resources import ACTIVE_STATUSES, Page, Upload, UploadChange
from narrowcast.service.backend import Backend
from narrowcast.service.errors import ConflictError
from narrowcast.service.storage.database import clock, now, take_turn
from narrowcast.service.storage.queries import delete_row, find, list_newest, noun, set_tags
from narrowcast.service.storage.tables import DRAFT, CacheRow, JobRow, ModelRow, UploadRow

NAMING = "submission"
"""The turn in which uploads get names. It is that of new jobs, which copy those names."""
_USES = (
    (JobRow.model_id, JobRow.model_name),
    (JobRow.tuned_model_id, JobRow.tuned_model_name),
    (JobRow.dataset_id, JobRow.dataset_name),
)


def list_uploads(
    backend: Backend,
    table: type[UploadRow],
    limit: int,
    cursor: str | None,
    *,
    sha256: str | None,
    name: str | None,
    tag: str | None,
) -> Page[Upload]:
    if sha256 is not None:  # a client asks this in place of uploading the file again
        with backend.database.write() as session:
            take_turn(session, NAMING)
            asked = [table.sha256 == sha256, *([] if name is None else [table.name == name])]
            mark_used(session, table, *asked)
            for draft in session.scalars(sa.select(table).filter_by(version=DRAFT).where(*asked)):
                keep(session, draft)
    with backend.database.read() as session:
        rows, next_cursor = list_newest(
            session, table, limit, cursor, sha256=sha256, name=name, tag=tag
        )
    items = [Upload.model_validate(row, from_attributes=True) for row in rows]
    return Page[Upload](items=items, next_cursor=next_cursor)


def mark_used(session: Session, table: type[UploadRow], *which: sa.ColumnElement[bool]) -> None:
    """Start these uploads' retention period anew. This also locks them against deletion."""
    session.execute(sa.update(table).where(*which).values(used_at=clock(session)))


def next_version(session: Session, table: type[UploadRow], name: str) -> int:
    """A deleted version's number is not given again while a job shows it."""
    stored = sa.select(sa.func.max(table.version)).where(table.name == name)
    shown = sa.select(sa.func.max(JobRow.model_version)).where(JobRow.model_name == name)
    latest: list[int | None] = [session.scalar(stored)]
    if table is ModelRow:
        latest.append(session.scalar(shown))
    return 1 + max(version or 0 for version in latest)


def keep(session: Session, upload: UploadRow) -> None:
    """Make a draft the next version of its name. Call this in the turn `NAMING`."""
    if upload.is_draft:
        upload.version = next_version(session, type(upload), upload.name)


def file_under(session: Session, upload: UploadRow, name: str) -> UploadRow:
    """Return the upload's file as a version of `name`. No other name loses a version to it."""
    table = type(upload)
    twin = sa.select(table).filter_by(sha256=upload.sha256, name=name).with_for_update()
    filed = session.scalar(twin)
    if filed is None and upload.is_draft:
        filed, upload.name = upload, name
    elif filed is None:
        filed = table(
            name=name,
            version=DRAFT,
            file_name=upload.file_name,
            sha256=upload.sha256,
            size_bytes=upload.size_bytes,
            info=upload.info,
            created_at=now(session),
        )
        session.add(filed)
    keep(session, filed)
    filed.used_at = now(session)
    session.flush()
    return filed


def change_upload(
    backend: Backend, table: type[UploadRow], upload_id: str, change: UploadChange
) -> UploadRow:
    with backend.database.write() as session:
        take_turn(session, NAMING)
        upload = find(session, table, upload_id, lock=True)
        if change.name is not None and change.name != upload.name:
            _rename(session, upload, change.name)
        keep(session, upload)
        set_tags(session, upload, change.tags_after(upload.tags))
        return upload


def delete_upload(backend: Backend, table: type[UploadRow], upload_id: str) -> None:
    """Finished jobs keep their results."""
    with backend.database.write() as session:
        upload = find(session, table, upload_id, lock=True)
        active = sa.select(JobRow).where(uses(upload_id), JobRow.status.in_(ACTIVE_STATUSES))
        if job := session.scalar(active.limit(1)):
            raise ConflictError(
                f"job {job.id} is {job.status} and uses this {noun(table)}: "
                "wait for it, or cancel it"
            )
        files = drop_upload(session, upload)
    backend.blobs.release(files)


def drop_upload(session: Session, upload: UploadRow) -> list[str]:
    """Delete the record, and return the hashes of the files to release after the commit.

    What was cached from a file, such as its held-out samples' uses, goes with its last name.
    """
    table = type(upload)
    owner = CacheRow.model_id if table is ModelRow else CacheRow.dataset_id
    twins = sa.select(table.id).where(table.sha256 == upload.sha256, table.id != upload.id)
    if twin := session.scalar(twins.limit(1).with_for_update(skip_locked=True)):
        session.execute(sa.update(CacheRow).where(owner == upload.id).values({owner: twin}))
    cached = session.scalars(sa.select(CacheRow.sha256).where(owner == upload.id)).all()
    delete_row(session, upload)
    return [upload.sha256, *cached]


def uses(upload_id: str | Mapped[str]) -> sa.ColumnElement[bool]:
    """Return the condition that a job uses this upload."""
    return sa.or_(*(column == upload_id for column, _ in _USES))


def _rename(session: Session, upload: UploadRow, name: str) -> None:
    """The upload takes its jobs along to the other name's history."""
    table = type(upload)
    if twin := session.scalar(sa.select(table).filter_by(sha256=upload.sha256, name=name)):
        raise ConflictError(
            f'the same file is already version {twin.version} of "{name}": '
            f"use that {noun(table)}, {twin.id}"
        )
    upload.version = next_version(session, table, name)
    upload.name = name
    for id_column, name_column in _USES:
        session.execute(sa.update(JobRow).where(id_column == upload.id).values({name_column: name}))
    jobs = sa.update(JobRow).where(JobRow.model_id == upload.id)
    session.execute(jobs.values(model_version=upload.version))
