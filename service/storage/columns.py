"""Column types that store the same values on SQLite and PostgreSQL."""

import re
import secrets
import time
from datetime import UTC, datetime

import sqlalchemy as sa

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")

# Only INTEGER counts up by itself in SQLite, where it has 64 bits.
Counter = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class AnyText(sa.TypeDecorator[str]):
    """Takes any string. NUL and lone surrogates, which the drivers refuse, become U+FFFD."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else _UNSTORABLE.sub("\ufffd", value)


class UtcTime(sa.TypeDecorator[datetime]):
    """SQLite forgets the time zone, and PostgreSQL answers in the session's."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        if value is None:
            return None
        return value.replace(tzinfo=UTC) if value.tzinfo is None else value.astimezone(UTC)


def new_id() -> str:
    """Ids sort by time, so the primary key also serves to list the newest first."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"
