"""Connections and transactions that behave alike on SQLite and PostgreSQL."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from multiprocessing.connection import wait
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json
from sqlalchemy.orm import Session

from narrowcast.errors import InputError
from narrowcast.errors.exhaustion import FULL_DISK_ERRNOS
from narrowcast.service.errors import StorageFullError, StorageUnavailableError
from narrowcast.service.settings import Settings
from narrowcast.service.storage.columns import UtcTime

_POSTGRES_DISK_FULL = "53100"
_SQLITE_SET_UP = (
    "PRAGMA busy_timeout = 30000",
    "PRAGMA foreign_keys = ON",
    f"PRAGMA journal_size_limit = {16 * 2**20}",
)
# A frozen process must not hold its row locks for longer than it takes to replace it.
_POSTGRES_SET_UP = ("SET idle_in_transaction_session_timeout = '20s'",)
_POSTGRES_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30_000}


def database_url(settings: Settings) -> sa.URL:
    if settings.database_url is None:
        return sa.URL.create("sqlite", database=str(settings.home / "narrowcast.db"))
    try:
        url = sa.make_url(settings.database_url)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unreadable")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise InputError(
        "NARROWCAST_DATABASE_URL must look like postgresql://user:password@host/database; "
        "leave it unset for SQLite"
    )


class Database:
    def __init__(self, url: sa.URL) -> None:
        self.url = url
        self.is_sqlite = url.get_backend_name() == "sqlite"
        timeouts = {name: v for name, v in _POSTGRES_TIMEOUTS.items() if name not in url.query}
        self.engine = sa.create_engine(
            url,
            connect_args={} if self.is_sqlite else timeouts,
            pool_size=10,
            hide_parameters=True,
            json_deserializer=from_json,
        )
        sa.event.listen(self.engine, "connect", self._set_up)
        if not self.is_sqlite:
            sa.event.listen(self.engine, "checkout", _replace_if_closed)
        # A transaction would give a reader no snapshot, and cost two more round trips.
        no_transaction = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        self._for_reading = self.engine if self.is_sqlite else no_transaction

    def _set_up(self, connection: Any, record: object) -> None:
        for statement in _SQLITE_SET_UP if self.is_sqlite else _POSTGRES_SET_UP:
            connection.execute(statement)
        connection.commit()

    @contextmanager
    def read(self) -> Iterator[Session]:
        with storage_faults(), Session(self._for_reading) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """One transaction, committed unless the block raises."""
        session = Session(self.engine, expire_on_commit=False)
        with storage_faults(), session, session.begin():
            if self.is_sqlite:  # it has no FOR UPDATE, so lock before the first read
                session.execute(sa.text("BEGIN IMMEDIATE"))
            yield session

    def close(self) -> None:
        self.engine.dispose()


def _replace_if_closed(connection: Any, *_: object) -> None:
    """An idle connection is readable only once it has ended. A ping would cost a round trip."""
    if connection.closed or wait([connection], timeout=0):
        raise sa.exc.DisconnectionError


def clock(session: Session) -> sa.ColumnElement[datetime]:
    """Return the database's clock, on which all machines agree, for use within a statement."""
    if session.get_bind().dialect.name == "sqlite":
        return sa.literal(datetime.now(UTC), UtcTime)
    return sa.func.clock_timestamp(type_=UtcTime)


def now(session: Session) -> datetime:
    return session.execute(sa.select(clock(session))).scalar_one()


def take_turn(session: Session, name: str) -> None:
    """Wait until no other write transaction has taken this turn. On SQLite they all take turns."""
    if session.get_bind().dialect.name != "sqlite":
        session.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(name))))


@contextmanager
def storage_faults() -> Iterator[None]:
    """Turn a full disk or a lost database into an error that says so."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL_DISK_ERRNOS:
            raise StorageFullError("the disk is full: free some space and try again") from error
        raise
    except sa.exc.TimeoutError as error:
        raise StorageUnavailableError("the database is overloaded: try again") from error
    except sa.exc.DBAPIError as error:
        if (
            getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            or getattr(error.orig, "sqlstate", None) == _POSTGRES_DISK_FULL
        ):
            raise StorageFullError(
                "the database's disk is full: free some space and try again"
            ) from error
        if error.connection_invalidated or isinstance(error, sa.exc.OperationalError):
            cause = str(error.orig).partition("\n")[0]
            raise StorageUnavailableError(f"the database is unavailable: {cause}") from error
        raise
