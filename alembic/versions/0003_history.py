"""Add versions, tags, a job's parent and short id, and its loss beside its speed and size."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _add_tags()
    _add_versions()
    _extend_jobs()
    _copy_losses()


def _required(name: str, type_: sa.types.TypeEngine[Any], default: str) -> sa.Column[Any]:
    return sa.Column(name, type_, nullable=False, server_default=default)


def _add_tags() -> None:
    op.create_table(
        "tags",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("tag", "owner_id")),
    )
    op.create_index("ix_tags_owner_id", "tags", ["owner_id"])
    for table in ("models", "datasets", "jobs"):
        op.add_column(table, _required("tags", sa.JSON(), "[]"))


def _add_versions() -> None:
    for table in ("models", "datasets"):
        op.add_column(table, _required("version", sa.BigInteger(), "1"))
        op.add_column(table, _required("file_name", sa.Text(), ""))
        op.create_index(f"ix_{table}_name", table, ["name"])
        op.execute(
            f"UPDATE {table} SET file_name = name, version = (SELECT count(*) FROM {table} AS other"
            f" WHERE other.name = {table}.name AND other.id <= {table}.id)"
        )


def _extend_jobs() -> None:
    op.add_column("jobs", _required("short_id", sa.Text(), ""))
    op.add_column("jobs", sa.Column("model_version", sa.BigInteger()))
    op.add_column("jobs", sa.Column("parent_id", sa.Text()))
    op.execute(
        "UPDATE jobs SET short_id = substr(id, length(id) - 5),"
        " parent_id = coalesce(retry_of, from_job_id),"
        " model_version = (SELECT version FROM models WHERE models.id = jobs.model_id)"
    )
    for columns in (["short_id", "id"], ["model_name", "id"], ["model_name", "status", "id"]):
        op.create_index("_".join(["ix_jobs", *columns]), "jobs", columns)


def _copy_losses() -> None:
    """Reports can be large, so they are read one at a time."""
    jobs = sa.table("jobs", sa.column("id"), sa.column("result", sa.JSON()))
    reports = sa.table("reports", sa.column("job_id"), sa.column("report", sa.JSON()))
    both = sa.select(jobs.c.result, reports.c.report).where(jobs.c.id == reports.c.job_id)
    connection = op.get_bind()
    for job_id in connection.scalars(sa.select(reports.c.job_id)).all():
        result, report = connection.execute(both.where(jobs.c.id == job_id)).one()
        if report["metrics"] and report["verdict"] != "unverified":
            main = report["metrics"][0]
            result |= {"metric": main["name"], "loss": main["loss"], "tolerance": main["tolerance"]}
            connection.execute(sa.update(jobs).where(jobs.c.id == job_id).values(result=result))
