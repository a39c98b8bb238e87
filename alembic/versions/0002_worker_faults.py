"""Keep the reason why a worker cannot run a target."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("workers", sa.Column("faults", sa.JSON(), nullable=False, server_default="{}"))
