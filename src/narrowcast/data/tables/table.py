"""Text cells under named columns, which Arrow stores on disk, counts and turns into numbers."""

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
from narrowcast.wording import excerpt, quoted

Row = tuple[str, Sequence[str]]
"""Where it is, such as `line 7`, and its cells without surrounding space."""
PLACE = ""
"""The column of places has the one name that no other can have."""
_MOST_CLASSES, _MOST_NUMBERED_CLASSES, _LONGEST_CLASS_NAME = 25_000, 1000, 150
_SAMPLED_CELLS, _ROWS_AT_ONCE = 50_000, 500


class Table:
    """A table reads its rows once, and describes those of its columns that have values."""

    def __init__(
        self, name: str, header: list[str] | None, rows: Iterable[Row], notes: Iterable[str] = ()
    ) -> None:
        if (first := next(rows := iter(rows), None)) is None:
            raise DataError(f"{name} has no rows of data: add the samples below the header")
        names = [each or str(at) for at, each in enumerate(header or [""] * len(first[1]), 1)]
        if twice := [each for each, uses in Counter(map(str.casefold, names)).items() if uses > 1]:
            raise DataError(f'{name} has two columns named "{twice[0]}": rename one')
        self._stored = _store([PLACE, *names], chain([first], rows))
        self.name, self.has_header, self.count = name, header is not None, len(self._stored)
        cells = chain.from_iterable(row for _, row in self.rows())
        self._mark = find_decimal_mark(islice(cells, _SAMPLED_CELLS))
        self.columns = list(filter(None, map(self._describe, names)))
        self.positions = {column.name: names.index(column.name) for column in self.columns}
        empty = [each for each in names if each not in self.positions and not each.isdigit()]
        self.notes = [*notes, *[Caveat(f"Columns without values: {quoted(empty)}.")] * bool(empty)]

    def rows(self) -> Iterator[Row]:
        for batch in self._stored.to_batches():
            places, *columns = batch.to_pydict().values()
            yield from zip(places, zip(*columns, strict=True), strict=True)

    def cells(self, column: str) -> list[str]:
        return list(self._stored[column].to_pylist())

    def numbers(self, column: str) -> NDArray[np.float64]:
        """Return a column's numbers, with NaN for each cell that holds no finite one."""
        with suppress(ValueError):  # Arrow reads only plain numbers, and not as spreadsheets do
            if self._mark != ",":
                plain = self._stored[column].cast("float64").to_numpy()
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
        others = pc.utf8_slice_codeunits(cells, 0, _LONGEST_CLASS_NAME + 1).filter(is_other)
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
        if not (cell := str(self._stored[column][row])):
            return f"{found} is empty: fill in the cell, or remove the row"
        found += f' holds "{excerpt(cell)}"'
        if looks_numeric(cell):
            doubt = "where the comma or point could mark decimals or thousands"
            return f"{found}, {doubt}: write numbers like 1234.5"
        return f"{found}, which is not a finite number: correct the cell, or remove the row"


def _store(names: list[str], rows: Iterator[Row]) -> Any:
    """Return an Arrow table of places and cells, mapped from a file that vanishes with it."""
    import pyarrow as pa

    schema = pa.schema(dict.fromkeys(names, pa.string()))
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            while part := [(place, *cells) for place, cells in islice(rows, _ROWS_AT_ONCE)]:
                writer.write(pa.record_batch(list(zip(*part, strict=True)), schema=schema))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()
