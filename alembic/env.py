"""Runs migrations for `narrowcast migrate`, and for `alembic revision` during development."""

from contextlib import closing

import sqlalchemy as sa
from alembic import context

from narrowcast.service.settings import Settings
from narrowcast.service.storage.database import Database, database_url
from narrowcast.service.storage.schema import migration_connection
from narrowcast.service.storage.tables import Row


def _is_compared(item: object, name: str | None, kind: str, *_: object) -> bool:
    """DBOS migrates its own tables, and on SQLite `chunks` is in another file."""
    return kind != "table" or (name in Row.metadata.tables and name != "chunks")


def _run(connection: sa.Connection) -> None:
    context.configure(
        connection=connection,
        target_metadata=Row.metadata,
        include_object=_is_compared,
        render_as_batch=True,
    )
    with context.begin_transaction():
        context.run_migrations()


if "connection" in context.config.attributes:
    _run(context.config.attributes["connection"])
else:
    with (
        closing(Database(database_url(Settings()))) as database,
        migration_connection(database) as connection,
    ):
        _run(connection)
        connection.commit()
