"""Looking up, listing and tagging, alike for every collection."""

from collections.abc import Iterable
from datetime import datetime
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.client.resources import MAX_TAGS
from narrowcast.errors import InputError
from narrowcast.service.errors import NotFoundError
from narrowcast.service.storage.columns import id_prefix
from narrowcast.service.storage.tables import ListedRow, TaggedRow, TagRow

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
    session: Session,
    table: type[Listed],
    limit: int,
    cursor: str | None,
    *conditions: sa.ColumnElement[bool],
    tag: str | None = None,
    since: datetime | None = None,
    before: datetime | None = None,
    **filters: str | None,
) -> tuple[list[Listed], str | None]:
    """A page and the next one's cursor. It costs the same however many rows there are."""
    given = {name: value for name, value in filters.items() if value is not None}
    query = sa.select(table).filter_by(**given).where(*conditions)
    keys = [table.id]
    if tag is not None:
        keys.append(TagRow.owner_id)
        query = query.join(TagRow, TagRow.owner_id == table.id).where(TagRow.tag == tag)
    ends = [end for end in (cursor, before and id_prefix(before)) if end is not None]
    for key in keys:  # PostgreSQL does not carry a range across a join
        if since is not None:
            query = query.where(key >= id_prefix(since))
        if ends:
            query = query.where(key < min(ends))
    rows = list(session.scalars(query.order_by(keys[-1].desc()).limit(limit + 1)))
    return rows[:limit], rows[limit - 1].id if len(rows) > limit else None


def set_tags(session: Session, row: TaggedRow, tags: Iterable[str]) -> None:
    """Replace the tags of a row that has its id, and that this transaction has made or locked."""
    distinct = sorted(set(tags))
    if len(distinct) > MAX_TAGS:
        raise InputError(
            f"{noun(type(row))} {row.id} would have {len(distinct)} tags, over the limit of "
            f"{MAX_TAGS}: remove some"
        )
    if row.tags:
        session.execute(sa.delete(TagRow).filter_by(owner_id=row.id))
    row.tags = distinct
    if row.tags:
        session.execute(sa.insert(TagRow), [{"tag": tag, "owner_id": row.id} for tag in row.tags])


def delete_row(session: Session, row: TaggedRow) -> None:
    set_tags(session, row, [])
    session.delete(row)
