"""Text cells under named columns, which Arrow stores, counts and turns into numbers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.summary import ColumnInfo
from narrowcast.data.tables.numbers import find_decimal_mark, looks_numeric, parse_number
from narrowcast.data.tables.roles import is_label_name
from narrowcast.errors import DataError
from narrowcast.wording import excerpt

Row = tuple[str, Sequence[str]]
"""Where it is, such as `line 7`, and its cells without surrounding space."""

_MOST_CLASSES, _MOST_NUMBERED_CLASSES, _LONGEST_CLASS_NAME = 25_000, 1000, 150
_CELLS_AT_ONCE = 50_000


class Table:
    """A table reads its rows once, and describes those of its columns that have values."""

    def __init__(
        self, name: str, header: list[str] | None, rows: Iterable[Row], notes: Iterable[str] = ()
    ) -> None:
        import pyarrow as pa

        self.places: list[str] = []
        cells, parts = self._flatten(rows), []
        while part := list(islice(cells, _CELLS_AT_ONCE)):
            parts.append(pa.array(part, pa.large_string()))
        if not parts:
            raise DataError(f"{name} has no rows of data: add the samples below the header")
        self.name, self.has_header, self.notes = name, header is not None, [*notes]
        self._cells, self.count = pa.concat_arrays(parts), len(self.places)
        self._width = len(self._cells) // self.count
        self._mark = find_decimal_mark(parts[0].to_pylist())
        names = [each or str(at) for at, each in enumerate(header or [""] * self._width, 1)]
        if twice := [each for each, uses in Counter(map(str.casefold, names)).items() if uses > 1]:
            raise DataError(f'{name} has two columns named "{twice[0]}": rename one')
        self.positions = {each: at for at, each in enumerate(names)}
        self.columns = [column for column in map(self._describe, names) if column is not None]
        self.positions = {column.name: self.positions[column.name] for column in self.columns}
        empty = [each for each in names if each not in self.positions and not each.isdigit()]
        self.notes += [f'Column "{each}" has no values.' for each in empty]

    def rows(self) -> Iterator[Row]:
        for at, place in enumerate(self.places):
            yield place, self._cells.slice(at * self._width, self._width).to_pylist()

    def cells(self, column: str) -> list[str]:
        return list(self._column(column).to_pylist())

    def numbers(self, column: str) -> NDArray[np.float64]:
        """Return a column's numbers, with NaN for each cell that holds no finite one."""
        cells = self._column(column)
        with suppress(ValueError):  # Arrow reads only plain numbers, and not as spreadsheets do
            if self._mark != ",":
                plain = cells.cast("float64").to_numpy()
                return np.where(np.isfinite(plain), plain, np.nan)
        return np.array([self.number(cell.as_py()) for cell in cells])

    def number(self, cell: str) -> float:
        return np.nan if (number := parse_number(cell, self._mark)) is None else number

    def summary_columns(self) -> list[ColumnInfo]:
        """Return the columns, without the distinct values of those that are plainly not classes."""
        return [
            each
            if each.categorical or is_label_name(each.name)
            else each.model_copy(update={"values": None})
            for each in self.columns
        ]

    def _flatten(self, rows: Iterable[Row]) -> Iterator[str]:
        for place, cells in rows:
            self.places.append(place)
            yield from cells

    def _column(self, name: str) -> Any:
        return self._cells.take(np.arange(self.positions[name], len(self._cells), self._width))

    def _describe(self, name: str) -> ColumnInfo | None:
        numbers = self.numbers(name)
        found, unparsed = numbers[~np.isnan(numbers)], np.flatnonzero(np.isnan(numbers))
        others = self._column(name).take(unparsed).to_pylist()
        texts = [cell for cell in others if cell and not looks_numeric(cell)]
        if not (filled := self.count - others.count("")):
            return None
        numeric, whole = 2 * len(texts) <= filled, bool((found == np.rint(found)).all())
        names = set(filter(None, others))
        distinct = len(names) + len(np.unique(found))
        are_few = distinct <= (_MOST_CLASSES if texts else _MOST_NUMBERED_CLASSES)
        are_few = are_few and max(map(len, names), default=0) <= _LONGEST_CLASS_NAME
        repeats = are_few and distinct <= max(2, self.count // 2) and distinct < self.count
        faults = ((int(at), c) for at, c in zip(unparsed, others, strict=True) if numeric or not c)
        return ColumnInfo(
            name=name,
            numeric=numeric,
            whole=numeric and whole,
            categorical=repeats and (whole or not numeric),
            values=sorted(names) if are_few and not numeric and not found.size else None,
            span=(found.min(), found.max()) if numeric and found.size else None,
            fault=next((self._fault(name, *each) for each in faults), None),
        )

    def _fault(self, column: str, row: int, cell: str) -> str:
        found = f'{self.name}, {self.places[row]}: column "{column}"'
        if not cell:
            return f"{found} is empty: fill in the cell, or remove the row"
        found += f' holds "{excerpt(cell)}"'
        if looks_numeric(cell):
            doubt = "where the comma or point could mark decimals or thousands"
            return f"{found}, {doubt}: write numbers like 1234.5"
        return f"{found}, which is not a finite number: correct the cell, or remove the row"
