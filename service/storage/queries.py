"""Looking up and listing, alike for every collection."""

from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.service.errors import NotFoundError
from narrowcast.service.storage.tables import ListedRow

Listed = TypeVar("Listed", bound=ListedRow)


def noun(table: type[ListedRow]) -> str:
    return table.__name__.removesuffix("Row").lower()


def find(session: Session, table: type[Listed], row_id: str, *, lock: bool = False) -> Listed:
    row = session.get(table, row_id, with_for_update=lock)
    if row is None:
        raise NotFoundError(
            f'there is no {noun(table)} "{row_id}": check the id against the list of {noun(table)}s'
        )
    return row


def list_newest(
    session: Session, table: type[Listed], limit: int, cursor: str | None, **filters: str | None
) -> tuple[list[Listed], str | None]:
    """A page and the next one's cursor. It costs the same however many rows there are."""
    query = sa.select(table).order_by(table.id.desc()).limit(limit + 1)
    query = query.filter_by(**{name: v for name, v in filters.items() if v is not None})
    if cursor is not None:
        query = query.where(table.id < cursor)
    rows = list(session.scalars(query))
    return rows[:limit], rows[limit - 1].id if len(rows) > limit else None
