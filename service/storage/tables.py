"""The schema as the code sees it. Only migrations create it; a test checks that the two agree."""

from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from narrowcast.client.resources import Access, ErrorCode, JobStatus
from narrowcast.report import Stage
from narrowcast.service.storage.columns import AnyText, Counter, UtcTime, new_id
from narrowcast.spec import TargetName

BlobLocation = Literal["database", "s3"]
DRAFT = 0
"""The version of an upload that a form has made, and that nothing has used, named or tagged."""


class Row(DeclarativeBase):
    metadata = sa.MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map = {  # noqa: RUF012
        str: AnyText,
        Literal: AnyText,
        int: sa.BigInteger,
        float: sa.Double,
        datetime: UtcTime,
        dict[str, Any]: sa.JSON(none_as_null=True),
        list[str]: sa.JSON,
        list[TargetName]: sa.JSON,
    }


class ListedRow(Row):
    __abstract__ = True

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)


class TaggedRow(ListedRow):
    __abstract__ = True

    tags: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """Change these only with `queries.set_tags`."""


class TagRow(Row):
    """The index of every table's `tags`, which the two databases cannot build alike over JSON."""

    __tablename__ = "tags"

    tag: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str] = mapped_column(primary_key=True, index=True)


class BlobRow(ListedRow):
    """Being written while `sha256` is null, and being removed once `touched_at` is null too."""

    __tablename__ = "blobs"

    sha256: Mapped[str | None] = mapped_column(unique=True)
    size_bytes: Mapped[int]
    location: Mapped[BlobLocation]
    touched_at: Mapped[datetime | None]


class ChunkRow(Row):
    """On SQLite this table has a file of its own, so it has no foreign key."""

    __tablename__ = "chunks"

    blob_id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    data: Mapped[bytes]


class UploadRow(TaggedRow):
    __abstract__ = True

    name: Mapped[str] = mapped_column(index=True)
    version: Mapped[int] = mapped_column(default=1, server_default="1")
    file_name: Mapped[str] = mapped_column(server_default="")
    """A job reads the file under this name, whose ending may tell its format."""
    sha256: Mapped[str] = mapped_column(sa.ForeignKey("blobs.sha256"))
    size_bytes: Mapped[int]
    info: Mapped[dict[str, Any]] = mapped_column()
    created_at: Mapped[datetime]
    used_at: Mapped[datetime | None]
    """When it was last uploaded again or given to a job. Retention counts from then."""

    @property
    def is_draft(self) -> bool:
        return self.version == DRAFT


class ModelRow(UploadRow):
    __tablename__ = "models"
    __table_args__ = (sa.UniqueConstraint("sha256", "name"),)


class DatasetRow(UploadRow):
    __tablename__ = "datasets"
    __table_args__ = (sa.UniqueConstraint("sha256", "name"),)


class JobRow(TaggedRow):
    __tablename__ = "jobs"
    __table_args__ = (
        sa.Index(None, "status", "id"),
        sa.Index(None, "model_id", "id"),
        sa.Index(None, "dataset_id", "id"),
        sa.Index(None, "tuned_model_id"),
        sa.Index(None, "short_id", "id"),
        sa.Index(None, "model_name", "id"),
        sa.Index(None, "model_name", "status", "id"),
    )

    short_id: Mapped[str] = mapped_column(server_default="")
    model_id: Mapped[str | None] = mapped_column(sa.ForeignKey("models.id", ondelete="SET NULL"))
    model_name: Mapped[str]
    model_version: Mapped[int | None]
    dataset_id: Mapped[str | None] = mapped_column(
        sa.ForeignKey("datasets.id", ondelete="SET NULL")
    )
    dataset_name: Mapped[str | None]
    tuned_model_id: Mapped[str | None] = mapped_column(
        sa.ForeignKey("models.id", ondelete="SET NULL")
    )
    tuned_model_name: Mapped[str | None]
    from_job_id: Mapped[str | None]
    parent_id: Mapped[str | None]
    spec: Mapped[dict[str, Any]]
    target: Mapped[TargetName]
    needs_export: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
    priority: Mapped[int]
    device: Mapped[str | None]
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    request_sha256: Mapped[str]

    status: Mapped[JobStatus] = mapped_column(default="queued")
    attempts: Mapped[int] = mapped_column(default=0)
    lost_workers: Mapped[int] = mapped_column(default=0)
    worker_id: Mapped[str | None]
    stage: Mapped[Stage | None]
    progress: Mapped[float] = mapped_column(default=0.0)
    message: Mapped[str] = mapped_column(default="")

    error: Mapped[str | None]
    error_code: Mapped[ErrorCode | None]
    result: Mapped[dict[str, Any] | None]
    result_sha256: Mapped[str | None] = mapped_column(sa.ForeignKey("blobs.sha256"), index=True)
    created_at: Mapped[datetime]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    @property
    def is_check(self) -> bool:
        return self.tuned_model_name is not None


def _job_key() -> sa.ForeignKey:
    return sa.ForeignKey("jobs.id", ondelete="CASCADE")


class ReportRow(Row):
    """Apart from the job's row, which is polled and must stay small."""

    __tablename__ = "reports"

    job_id: Mapped[str] = mapped_column(_job_key(), primary_key=True)
    report: Mapped[dict[str, Any]]


class TrialRow(Row):
    __tablename__ = "trials"

    job_id: Mapped[str] = mapped_column(_job_key(), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    trial: Mapped[dict[str, Any]]


class LogRow(Row):
    __tablename__ = "job_logs"
    __table_args__ = (sa.Index(None, "job_id", "number"),)

    number: Mapped[int] = mapped_column(Counter, primary_key=True)
    job_id: Mapped[str] = mapped_column(_job_key())
    time: Mapped[datetime]
    level: Mapped[str]
    message: Mapped[str]


class JobTotalRow(Row):
    """A histogram of finished jobs, so that metrics neither scan jobs nor drop on deletion."""

    __tablename__ = "job_totals"

    status: Mapped[JobStatus] = mapped_column(primary_key=True)
    up_to_seconds: Mapped[float] = mapped_column(primary_key=True)
    jobs: Mapped[int]
    seconds: Mapped[float]


class CacheRow(Row):
    """Statistics or probes. They derive from a model and a dataset, and go when either does."""

    __tablename__ = "cache_entries"

    key: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(sa.ForeignKey("blobs.sha256"), index=True)
    size_bytes: Mapped[int]
    model_id: Mapped[str | None] = mapped_column(sa.ForeignKey("models.id", ondelete="CASCADE"))
    dataset_id: Mapped[str | None] = mapped_column(sa.ForeignKey("datasets.id", ondelete="CASCADE"))
    used_at: Mapped[datetime]


class WorkerRow(ListedRow):
    __tablename__ = "workers"

    host: Mapped[str]
    device: Mapped[str]
    hardware: Mapped[str]
    memory_bytes: Mapped[int]
    labels: Mapped[list[str]]
    targets: Mapped[list[TargetName]]
    can_export: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
    faults: Mapped[dict[str, Any]] = mapped_column(default=dict, server_default="{}")
    """By target, why the test model did not run when the worker last started."""
    version: Mapped[str]
    gone: Mapped[bool]
    """It stopped, or was found dead, and its job has been taken from it."""
    started_at: Mapped[datetime]
    last_seen_at: Mapped[datetime]


class SweepRow(Row):
    """When a worker last applied a retention period, which the API's own settings may lack."""

    __tablename__ = "sweeps"

    days: Mapped[float] = mapped_column(primary_key=True)
    """Infinite for a worker that keeps everything."""
    swept_at: Mapped[datetime]


class ReceiverRow(Row):
    """An address for notices that some process has in its settings. Only its hash is stored."""

    __tablename__ = "receivers"

    id: Mapped[str] = mapped_column(primary_key=True)
    gone: Mapped[bool]
    """It has answered 410."""
    last_seen_at: Mapped[datetime]


class NoticeRow(Row):
    """A notice that has yet to arrive. It outlasts its job."""

    __tablename__ = "notices"
    __table_args__ = (sa.Index(None, "receiver_id", "due_at"),)

    job_id: Mapped[str] = mapped_column(primary_key=True)
    receiver_id: Mapped[str] = mapped_column(primary_key=True)
    body: Mapped[str]
    tries: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime]


class KeyRow(ListedRow):
    __tablename__ = "api_keys"

    name: Mapped[str]
    access: Mapped[Access]
    secret_sha256: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime]
    revoked_at: Mapped[datetime | None]


class SignInRow(Row):
    """A browser's stand-in for a key, so that no cookie holds the key itself."""

    __tablename__ = "sign_ins"

    token_sha256: Mapped[str] = mapped_column(primary_key=True)
    key_id: Mapped[str] = mapped_column(sa.ForeignKey("api_keys.id", ondelete="CASCADE"))
    expires_at: Mapped[datetime]
