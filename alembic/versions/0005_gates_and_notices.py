"""Say whether each job passed, keep the meaning of stored options, and give notices a table."""

import json
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

from narrowcast.report import Report

revision = "0005"
down_revision = "0004"

JOBS = sa.table(
    "jobs", sa.column("id"), sa.column("spec", sa.JSON()), sa.column("result", sa.JSON())
)
REPORTS = sa.table("reports", sa.column("job_id"), sa.column("report", sa.JSON()))


def upgrade() -> None:
    with op.batch_alter_table("jobs") as jobs:
        jobs.drop_column("retry_of")  # `parent_id` holds the same
    for job_id in op.get_bind().scalars(sa.select(JOBS.c.id)).all():
        _upgrade_job(job_id)
    _move_unsent_notices(*_create_notices())


def _upgrade_job(job_id: str) -> None:
    """Reports can be large, so they are read one at a time."""
    connection, is_job = op.get_bind(), JOBS.c.id == job_id
    both = JOBS.outerjoin(REPORTS, REPORTS.c.job_id == JOBS.c.id)
    stored = sa.select(JOBS.c.spec, JOBS.c.result, REPORTS.c.report).select_from(both)
    spec, result, report = connection.execute(stored.where(is_job)).one()
    changes = {"spec": _upgrade_spec(spec)}
    if report is None:
        # The job may yet run, or be retried. 1 was the default, and now rules out batches.
        if spec["batch_size"] == 1:
            changes["spec"]["batch_size"] = None
    else:
        report["spec"] = _upgrade_spec(report["spec"])
        connection.execute(sa.update(REPORTS).filter_by(job_id=job_id).values(report=report))
        changes["result"] = result | {"passed": Report.model_validate(report).passed}
    connection.execute(sa.update(JOBS).where(is_job).values(changes))


def _upgrade_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Only a real device can confirm. A report's `emulated` still says how its job ran."""
    kept = {name: value for name, value in spec.items() if name != "require_device"}
    return kept if spec["confidence"] is None else kept | {"emulate": False}


def _create_notices() -> tuple[sa.Table, sa.Table]:
    receivers = op.create_table(
        "receivers",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("gone", sa.Boolean(), nullable=False),
        sa.Column("last_seen_at", sa.DateTime(timezone=True), nullable=False),
    )
    notices = op.create_table(
        "notices",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("job_id", "receiver_id")),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("tries", sa.BigInteger(), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_index("ix_notices_receiver_id_due_at", "notices", ["receiver_id", "due_at"])
    return receivers, notices


def _move_unsent_notices(receivers: sa.Table, notices: sa.Table) -> None:
    """Each one's next try was a workflow of DBOS."""
    connection, now = op.get_bind(), datetime.now(UTC)
    dbos = "" if connection.dialect.name == "sqlite" else "dbos."
    is_unsent = "name = 'deliver_notice' AND status IN ('ENQUEUED', 'DELAYED', 'PENDING')"
    query = (
        f"SELECT coalesce(given.inputs, workflow.inputs) FROM {dbos}workflow_status AS workflow"
        f" LEFT JOIN {dbos}workflow_input AS given USING (workflow_uuid) WHERE {is_unsent}"
    )
    tries = [json.loads(each)["positionalArgs"][0] for each in connection.scalars(sa.text(query))]
    for receiver_id in {each["receiver"] for each in tries}:
        connection.execute(receivers.insert().values(id=receiver_id, gone=False, last_seen_at=now))
    # A worker that died between two tries left both.
    for each in {(each["job_id"], each["receiver"]): each for each in tries}.values():
        event = json.loads(each["body"])
        if result := connection.scalar(sa.select(JOBS.c.result).filter_by(id=each["job_id"])):
            event["data"]["result"] = result
        connection.execute(
            notices.insert().values(
                job_id=each["job_id"],
                receiver_id=each["receiver"],
                body=json.dumps(event, separators=(",", ":")),
                tries=each["number"] - 1,
                due_at=now,
            )
        )
    op.execute(f"UPDATE {dbos}workflow_status SET status = 'CANCELLED' WHERE {is_unsent}")
