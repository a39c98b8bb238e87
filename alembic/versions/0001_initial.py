"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT, INTEGER, JSON = sa.Text(), sa.BigInteger(), sa.JSON()
REAL: sa.Double[float] = sa.Double()
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    _create_blobs()
    _create_uploads()
    _create_jobs()
    _create_job_records()
    _create_fleet()
    _create_access()


def _required(**types: sa.types.TypeEngine[Any]) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_, nullable=False) for name, type_ in types.items()]


def _optional(**types: sa.types.TypeEngine[Any]) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_) for name, type_ in types.items()]


def _refers(column: str, target: str, ondelete: str | None = None) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [target], ondelete=ondelete)


def _index(table: str, *columns: str) -> None:
    op.create_index("_".join(["ix", table, *columns]), table, list(columns))


def _create_blobs() -> None:
    op.create_table(
        "blobs",
        *_required(id=TEXT, size_bytes=INTEGER, location=TEXT),
        *_optional(sha256=TEXT, touched_at=TIME),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("sha256"),
    )
    on_sqlite = op.get_bind().dialect.name == "sqlite"
    op.create_table(
        "chunks",
        *_required(blob_id=TEXT, number=INTEGER, data=sa.LargeBinary()),
        sa.PrimaryKeyConstraint("blob_id", "number"),
        schema="bulk" if on_sqlite else None,
        if_not_exists=True,  # a crash can commit one of SQLite's two files and not the other
    )
    if not on_sqlite:  # weights do not compress, and trying is slow
        op.execute("ALTER TABLE chunks ALTER COLUMN data SET STORAGE EXTERNAL")


def _create_uploads() -> None:
    for table in ("models", "datasets"):
        op.create_table(
            table,
            *_required(id=TEXT, name=TEXT, sha256=TEXT, size_bytes=INTEGER),
            *_required(info=JSON, created_at=TIME),
            sa.PrimaryKeyConstraint("id"),
            sa.UniqueConstraint("sha256", "name"),
            _refers("sha256", "blobs.sha256"),
        )
    op.create_table(
        "cache_entries",
        *_required(key=TEXT, sha256=TEXT, size_bytes=INTEGER, model_id=TEXT, used_at=TIME),
        *_optional(dataset_id=TEXT),
        sa.PrimaryKeyConstraint("key"),
        _refers("sha256", "blobs.sha256"),
        _refers("model_id", "models.id", "CASCADE"),
        _refers("dataset_id", "datasets.id", "CASCADE"),
    )
    _index("cache_entries", "sha256")


def _create_jobs() -> None:
    op.create_table(
        "jobs",
        *_required(id=TEXT, model_name=TEXT, spec=JSON, target=TEXT, priority=INTEGER),
        *_optional(model_id=TEXT, dataset_id=TEXT, dataset_name=TEXT, device=TEXT),
        *_required(request_sha256=TEXT),
        *_optional(idempotency_key=TEXT, retry_of=TEXT),
        *_required(status=TEXT, attempts=INTEGER, lost_workers=INTEGER),
        *_required(progress=REAL, message=TEXT, created_at=TIME),
        *_optional(worker_id=TEXT, stage=TEXT, started_at=TIME, finished_at=TIME),
        *_optional(error=TEXT, error_code=TEXT, result=JSON, result_sha256=TEXT),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("idempotency_key"),
        _refers("model_id", "models.id", "SET NULL"),
        _refers("dataset_id", "datasets.id", "SET NULL"),
        _refers("result_sha256", "blobs.sha256"),
    )
    for column in ("status", "model_id", "dataset_id"):
        _index("jobs", column, "id")
    _index("jobs", "result_sha256")


def _create_job_records() -> None:
    op.create_table(
        "reports",
        *_required(job_id=TEXT, report=JSON),
        sa.PrimaryKeyConstraint("job_id"),
        _refers("job_id", "jobs.id", "CASCADE"),
    )
    op.create_table(
        "trials",
        *_required(job_id=TEXT, number=INTEGER, trial=JSON),
        sa.PrimaryKeyConstraint("job_id", "number"),
        _refers("job_id", "jobs.id", "CASCADE"),
    )
    op.create_table(
        "job_logs",
        *_required(number=INTEGER.with_variant(sa.Integer(), "sqlite")),
        *_required(job_id=TEXT, time=TIME, level=TEXT, message=TEXT),
        sa.PrimaryKeyConstraint("number"),
        _refers("job_id", "jobs.id", "CASCADE"),
    )
    _index("job_logs", "job_id", "number")
    op.create_table(
        "job_totals",
        *_required(status=TEXT, up_to_seconds=REAL, jobs=INTEGER, seconds=REAL),
        sa.PrimaryKeyConstraint("status", "up_to_seconds"),
    )


def _create_fleet() -> None:
    op.create_table(
        "workers",
        *_required(id=TEXT, host=TEXT, device=TEXT, hardware=TEXT, memory_bytes=INTEGER),
        *_required(labels=JSON, targets=JSON, version=TEXT, gone=sa.Boolean()),
        *_required(started_at=TIME, last_seen_at=TIME),
        sa.PrimaryKeyConstraint("id"),
    )


def _create_access() -> None:
    op.create_table(
        "api_keys",
        *_required(id=TEXT, name=TEXT, access=TEXT, secret_sha256=TEXT, created_at=TIME),
        *_optional(revoked_at=TIME),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("secret_sha256"),
    )
    op.create_table(
        "sign_ins",
        *_required(token_sha256=TEXT, key_id=TEXT, expires_at=TIME),
        sa.PrimaryKeyConstraint("token_sha256"),
        _refers("key_id", "api_keys.id", "CASCADE"),
    )
