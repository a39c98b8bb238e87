"""Say whether each job passed, and keep the meaning of stored options."""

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
    for job_id in op.get_bind().scalars(sa.select(JOBS.c.id)).all():
        _upgrade_job(job_id)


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
