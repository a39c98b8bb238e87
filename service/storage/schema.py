"""Brings a database to this release's schema."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock

import narrowcast
from narrowcast.errors import InputError, ServerError
from narrowcast.service.jobs.queue import migrate_queue
from narrowcast.service.settings import Settings
from narrowcast.service.storage.chunks import chunk_file
from narrowcast.service.storage.database import Database, database_url, storage_faults

_SCRIPTS = Path(narrowcast.__file__).parent / "migrations"
_ADVISORY_LOCK = int.from_bytes(b"narrowca")


def migrate(settings: Settings, *, upgrade: bool = True) -> str:
    """Create the schema, or with `upgrade` also update an older one. Returns its revision."""
    _make_home(settings.home)
    scripts = ScriptDirectory(_SCRIPTS)
    head = str(scripts.get_current_head())
    with (
        closing(Database(database_url(settings))) as database,
        storage_faults(),
        migration_connection(database) as connection,
    ):
        current = MigrationContext.configure(connection).get_current_revision()
        if current not in {None, *(script.revision for script in scripts.walk_revisions())}:
            raise ServerError(
                f"the database has schema {current}, from a newer Narrowcast: upgrade this one"
            )
        if current not in (None, head) and not upgrade:
            raise ServerError(
                f"the database has schema {current}, not {head}: run `narrowcast migrate`"
            )
        if upgrade or current is None:
            connection.commit()
            migrate_queue(database)
            _upgrade(connection)
    return head


@contextmanager
def migration_connection(database: Database) -> Iterator[sa.Connection]:
    """A connection on which no other process is migrating. SQLite's chunk file is `bulk`."""
    if not database.is_sqlite:
        with _private_connection(database) as connection:
            # DBOS builds indexes concurrently, which waits for every open transaction. So none
            # stays open here, not even one that waits for the lock.
            while not connection.scalar(sa.select(sa.func.pg_try_advisory_lock(_ADVISORY_LOCK))):
                connection.commit()
                time.sleep(0.1)
            yield connection  # the lock ends with the connection
        return
    with FileLock(f"{database.url.database}.lock"), _private_connection(database) as connection:
        connection.exec_driver_sql("ATTACH ? AS bulk", (str(chunk_file(database)),))
        # The first two bind only while the file is empty. Deleting then shrinks the file.
        connection.exec_driver_sql("PRAGMA bulk.page_size = 65536")
        connection.exec_driver_sql("PRAGMA bulk.auto_vacuum = FULL")
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        # Altering a table means dropping a copy of it, which must not cascade.
        connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        yield connection


def _private_connection(database: Database) -> sa.Connection:
    """Closing really closes it, so that its lock and its settings never reach the pool."""
    connection = database.engine.connect()
    connection.detach()
    return connection


def _upgrade(connection: sa.Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
    if connection.dialect.name == "sqlite":  # the driver would commit each statement by itself
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    command.upgrade(config, "head")
    connection.commit()


def _make_home(home: Path) -> None:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "run").mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {home} as --home: {error.strerror}") from None
