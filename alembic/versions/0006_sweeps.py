"""Record the retention periods that workers apply."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "sweeps",
        sa.Column("days", sa.Double(), primary_key=True),
        sa.Column("swept_at", sa.DateTime(timezone=True), nullable=False),
    )
