"""Finds jobs by a part of their model's name, in any letter case."""

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.service.storage.tables import JobRow


def is_named_like(session: Session, part: str) -> sa.ColumnElement[bool]:
    """Return the condition on jobs. Its cost grows with the names, and not with the jobs."""
    # Neither database skips through an index by itself, so this steps from each name to the next.
    names = sa.select(sa.func.min(JobRow.model_name).label("name")).cte(recursive=True)
    following = sa.select(sa.func.min(JobRow.model_name)).where(JobRow.model_name > names.c.name)
    names = names.union_all(sa.select(following.scalar_subquery()).where(names.c.name.is_not(None)))
    # The databases' own folding knows only ASCII, or depends on their locale.
    known = session.scalars(sa.select(names).where(names.c.name.is_not(None)))
    return JobRow.model_name.in_([name for name in known if part.casefold() in name.casefold()])
