"""Add checks, jobs that start from a job, cache entries about data alone, and workers' faults."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    with op.batch_alter_table("jobs") as jobs:
        for name in ("tuned_model_id", "tuned_model_name", "from_job_id"):
            jobs.add_column(sa.Column(name, sa.Text()))
        jobs.create_foreign_key(
            "fk_jobs_tuned_model_id", "models", ["tuned_model_id"], ["id"], ondelete="SET NULL"
        )
        jobs.create_index("ix_jobs_tuned_model_id", ["tuned_model_id"])
    with op.batch_alter_table("cache_entries") as entries:
        entries.alter_column("model_id", existing_type=sa.Text(), nullable=True)
    op.add_column("workers", sa.Column("faults", sa.JSON(), nullable=False, server_default="{}"))
