"""Finds the samples that belong together, such as the candidates for one query."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.summary import ColumnInfo, DatasetInfo
from narrowcast.data.tables.roles import NO_COLUMN, find_column, first_named
from narrowcast.data.tables.table import Table
from narrowcast.errors import DataError
from narrowcast.spec import Spec

_USUAL_NAMES = ("queryid", "qid")
_FEWEST_GROUPS = 2


@dataclass(frozen=True)
class Grouping:
    """A grouping gives each sample the number of its group, from the column of that name."""

    column: str
    ids: NDArray[np.int64]


def find_group_column(info: DatasetInfo, spec: Spec) -> str | None:
    """Return the column or array that the job names, or else one with a usual name."""
    arrays = dict.fromkeys(name for layout in info.layouts for name in layout.arrays)
    columns = info.columns or [ColumnInfo(name=name, numeric=True) for name in arrays]
    if spec.group_column is None:
        found = first_named(columns, _USUAL_NAMES) or _repeated_query(info.columns)
    elif spec.group_column.casefold() == NO_COLUMN:
        found = None
    else:
        found = find_column(columns, spec.group_column)
    if found is None:
        return None
    for layout in info.layouts:
        if found.name not in layout.arrays:
            raise DataError(
                f'{layout.file} has no "{found.name}", which other samples have: give every '
                f"sample its group, or pass --group-column {NO_COLUMN}"
            )
    return found.name


def without_group(info: DatasetInfo, spec: Spec) -> list[ColumnInfo]:
    """Return the columns that are left to hold the labels of image or audio files."""
    group = find_group_column(info, spec)
    return [column for column in info.columns if column.name != group]


def group_files(table: Table | None, column: str | None, names: Sequence[str]) -> Grouping | None:
    """Group image or audio files by a column of the table that has a row for each."""
    if table is None or column is None:
        return None
    return read_grouping(column, table.cells(column), names.__getitem__)


def _repeated_query(columns: Sequence[ColumnInfo]) -> ColumnInfo | None:
    query = first_named(columns, ["query"])
    return query if query is not None and query.categorical else None


def read_grouping(column: str, keys: Iterable[object], name: Callable[[int], str]) -> Grouping:
    """Number the groups. Each sample's key is one value, or an array that repeats one value."""
    numbers: dict[Hashable, int] = {}
    ids = []
    for index, key in enumerate(keys):
        values = [key] if isinstance(key, str) else np.unique(np.asarray(key)).tolist()
        if len(values) != 1 or values[0] == "" or values[0] != values[0]:
            found = f"{len(values)} different values" if len(values) > 1 else "no value"
            raise DataError(
                f'{name(index)} has {found} for "{column}": give each sample the one group '
                "that it belongs to"
            )
        ids.append(numbers.setdefault(values[0], len(numbers)))
    if len(numbers) < _FEWEST_GROUPS <= len(ids):
        raise DataError(
            f'all samples have the same "{column}", so none could be held out: give samples of '
            f"many groups, or pass --group-column {NO_COLUMN}"
        )
    return Grouping(column, np.array(ids, np.int64))
