"""Column types that store the same values on SQLite and PostgreSQL."""

import re
import secrets
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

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


def new_id(*, at: datetime | None = None) -> str:
    """Ids sort by time, so the primary key also serves to list the newest first, and by date."""
    return id_prefix(at or datetime.now(UTC)) + secrets.token_hex(5)


def id_prefix(moment: datetime) -> str:
    """Return what sorts after the ids of earlier times, and before all others."""
    microseconds = (moment - _EPOCH) // timedelta(microseconds=1)
    return f"{min(max(microseconds, 0), 16**14 - 1):014x}"
