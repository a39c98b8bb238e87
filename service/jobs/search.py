"""Finds jobs by a part of their model's name, in any letter case."""

import re
from typing import cast

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from narrowcast.service.storage.tables import JobRow


def jobs_named_like(part: str) -> type[JobRow]:
    """Return what to list in the place of `JobRow`. The cost grows with names, not with jobs."""
    # Neither database skips through an index by itself, so this steps from each name to the next.
    names = sa.select(sa.func.min(JobRow.model_name).label("name")).cte(recursive=True)
    following = sa.select(sa.func.min(JobRow.model_name)).where(JobRow.model_name > names.c.name)
    names = names.union_all(sa.select(following.scalar_subquery()).where(names.c.name.is_not(None)))
    matching = sa.select(names).where(names.c.name.regexp_match(_in_any_case(part)))
    jobs = sa.select(JobRow).where(JobRow.model_name.in_(matching))
    return cast("type[JobRow]", aliased(JobRow, jobs.subquery()))


def _in_any_case(text: str) -> str:
    """The databases' own folding knows only ASCII, or depends on their locale."""
    forms = (
        sorted({letter, letter.lower(), letter.upper(), letter.upper().lower()}) for letter in text
    )
    return "".join(f"(?:{'|'.join(map(re.escape, each))})" for each in forms)
