"""Named columns, which Arrow stores on disk, counts and turns into numbers."""

import mmap
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.summary import Caveat, ColumnInfo
from narrowcast.data.tables.numbers import find_decimal_mark, looks_numeric, parse_number
from narrowcast.data.tables.roles import is_label_name
from narrowcast.errors import DataError
from narrowcast.errors.wording import excerpt, quoted

Row = tuple[str, Sequence[str]]
"""Where it is, such as `line 7`, and its cells without surrounding space."""
PLACE = ""
"""The column of places has the one name that no other can have."""
_MOST_CLASSES, _MOST_NUMBERED_CLASSES, _LONGEST_CLASS_NAME = 25_000, 1000, 150
_SAMPLED_CELLS, _ROWS_AT_ONCE = 50_000, 500


class Table:
    """A table reads its Arrow `parts` once, and describes those of its columns that have values."""

    def __init__(
        self,
        name: str,
        parts: Iterable[Any],
        notes: Iterable[str] = (),
        has_header: bool = True,
        lists: Sequence[str] = (),
    ) -> None:
        """The columns in `lists` hold some JSON arrays, and are not among `columns`."""
        self.name, self.has_header, self._stored = name, has_header, _store(iter(parts), name)
        self.count, names = len(self._stored), self._stored.column_names[1:]
        if twice := [each for each, uses in Counter(map(str.casefold, names)).items() if uses > 1]:
            raise DataError(f'{name} has two columns named "{twice[0]}": rename one')
        self.lists, names = list(lists), [each for each in names if each not in lists]
        cells = chain.from_iterable(row for _, row in self.rows(names))
        self._mark = find_decimal_mark(islice(cells, _SAMPLED_CELLS))
        described = {each: self._describe(each) for each in names}
        self.columns, self.notes = list(filter(None, described.values())), list(notes)
        if empty := [each for each in names if not described[each] and not each.isdigit()]:
            self.notes.append(Caveat(f"Columns without values: {quoted(empty)}."))

    def only(self, is_kept: NDArray[np.bool_], but: str | None = None) -> "Table":
        """Return a table of some of the rows, and of the columns with values."""
        names = (column.name for column in self.columns if column.name != but)
        kept = self._stored.select([PLACE, *names, *self.lists])
        spans = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, self.count, _ROWS_AT_ONCE))
        parts = (kept[span].filter(is_kept[span]) for span in spans)
        return Table(self.name, parts, self.notes, self.has_header, self.lists)

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for batch in self._stored.select([PLACE, *columns]).to_batches():
            texts = (_as_text(column).to_pylist() for column in batch.columns)
            yield from ((row[0], row[1:]) for row in zip(*texts, strict=True))

    def cells(self, column: str) -> list[str]:
        return list(_as_text(self._stored[column]).to_pylist())

    def numbers(self, column: str) -> NDArray[np.float64]:
        """Return a column's numbers, with NaN for each cell that holds no finite one."""
        with suppress(ValueError):  # Arrow reads only plain numbers, and not as spreadsheets do
            if self._mark != ",":
                plain = self._stored[column].cast("float64", safe=False).to_numpy()
                return np.where(np.isfinite(plain), plain, np.nan)
        return np.fromiter(map(self.number, map(str, self._stored[column])), float)

    def number(self, cell: str) -> float:
        return np.nan if (number := parse_number(cell, self._mark)) is None else number

    def summary_columns(self) -> list[ColumnInfo]:
        """Return the columns, without the distinct values of those that are plainly not classes."""
        kept = {c.name: c.values for c in self.columns if c.categorical or is_label_name(c.name)}
        return [c.model_copy(update={"values": kept.get(c.name)}) for c in self.columns]

    def _describe(self, name: str) -> ColumnInfo | None:
        import pyarrow.compute as pc

        cells, numbers = self._stored[name], self.numbers(name)
        found, is_other = numbers[~np.isnan(numbers)], np.isnan(numbers)
        cells = pc.utf8_slice_codeunits(_as_text(cells), 0, _LONGEST_CLASS_NAME + 1)
        others = cells.filter(is_other)
        if not (filled := self.count - len(others.filter(pc.equal(others, "")))):
            return None
        texts = sum(not looks_numeric(cell) for cell in map(str, others) if cell)
        numeric, whole = 2 * texts <= filled, bool((found == np.rint(found)).all())
        names = set(filter(None, others.unique()[: _MOST_CLASSES + 2].to_pylist()))
        distinct = len(names) + len(np.unique(found))
        are_few = distinct <= (_MOST_CLASSES if texts else _MOST_NUMBERED_CLASSES)
        are_few = are_few and max(map(len, names), default=0) <= _LONGEST_CLASS_NAME
        repeats = are_few and distinct <= max(2, self.count // 2) and distinct < self.count
        faulty = np.flatnonzero(is_other if numeric else pc.equal(cells, "").to_numpy())
        return ColumnInfo(
            name=name,
            numeric=numeric,
            whole=numeric and whole,
            categorical=repeats and (whole or not numeric),
            values=sorted(names) if are_few and not numeric and not found.size else None,
            span=(found.min(), found.max()) if numeric and found.size else None,
            fault=self._fault(name, int(faulty[0])) if faulty.size else None,
        )

    def _fault(self, column: str, row: int) -> str:
        found = f'{self.name}, {self._stored[PLACE][row]}: column "{column}"'
        if not (cell := str(_as_text(self._stored[column][row : row + 1])[0])):
            return f"{found} is empty: fill in the cell, or remove the row"
        found += f' holds "{excerpt(cell)}"'
        if looks_numeric(cell):
            doubt = "where the comma or point could mark decimals or thousands"
            return f"{found}, {doubt}: write numbers like 1234.5"
        return f"{found}, which is not a finite number: correct the cell, or remove the row"


def text_table(
    name: str,
    header: list[str] | None,
    rows: Iterable[Row],
    notes: Iterable[str] = (),
    lists: Sequence[str] = (),
) -> Table:
    import pyarrow as pa

    def parts(rest: Iterator[Row]) -> Iterator[Any]:
        while chunk := [(place, *cells) for place, cells in islice(rest, _ROWS_AT_ONCE)]:
            given = header or [""] * (len(chunk[0]) - 1)
            names = [PLACE, *(each or str(at) for at, each in enumerate(given, 1))]
            yield pa.table(list(zip(*chunk, strict=True)), names)

    return Table(name, parts(iter(rows)), notes, header is not None, lists)


def note_lists(name: str, columns: Sequence[str]) -> list[str]:
    note = f"Columns of {name} with lists were left out: {quoted(columns)}."
    return [Caveat(note) if any(map(is_label_name, columns)) else note] * bool(columns)


def _as_text(cells: Any) -> Any:
    import pyarrow.compute as pc

    return pc.utf8_trim_whitespace(cells.cast("string").fill_null(""))


def _store(parts: Iterator[Any], name: str) -> Any:
    """Return the parts as one Arrow table, mapped from a file that vanishes with it."""
    import pyarrow as pa

    if (first := next(parts, None)) is None:
        raise DataError(f"{name} has no rows of data: add the samples below the header")
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, first.schema) as writer:
            for part in chain([first], parts):
                writer.write(part)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()
