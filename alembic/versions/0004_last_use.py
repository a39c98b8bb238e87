"""Add the time at which an upload was last used."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table in ("models", "datasets"):
        op.add_column(table, sa.Column("used_at", sa.DateTime(timezone=True)))
