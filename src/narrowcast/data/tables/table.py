"""Rows of text cells under named columns, read from their file on each pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from narrowcast.data.summary import ColumnInfo
from narrowcast.data.tables.numbers import Mark, find_decimal_mark, looks_numeric, parse_number
from narrowcast.data.tables.roles import is_label_name
from narrowcast.errors import DataError
from narrowcast.wording import excerpt

Row = tuple[str, Sequence[str]]
"""Where it is, such as `line 7`, and its cells without surrounding space."""

MOST_CLASSES = 25_000
_MOST_NUMBERED_CLASSES = 1000
_LONGEST_CLASS_NAME = 150
_SAMPLED_CELLS = 50_000


class Table:
    """Checks every row once, and describes the columns. Those without any value are left out."""

    def __init__(
        self,
        name: str,
        header: Sequence[str] | None,
        rows: Callable[[], Iterator[Row]],
        notes: Sequence[str] = (),
    ) -> None:
        self.name, self.has_header, self.rows, self.notes = name, header is not None, rows, [*notes]
        cells = (cell for _, row in rows() for cell in row)
        self._mark: Mark = find_decimal_mark(islice(cells, _SAMPLED_CELLS))
        tallies = self._tally(header)
        if not self.count:
            raise DataError(f"{name} has no rows of data: add the samples below the header")
        kept = {tally.name: at for at, tally in enumerate(tallies) if tally.numbers + tally.texts}
        self.positions = kept
        self.columns = [tallies[at].describe(name, self.count) for at in kept.values()]
        if self.has_header:
            empty = [tally.name for tally in tallies if tally.name not in kept]
            self.notes += [f'Column "{n}" has no values.' for n in empty if not n.isdigit()]

    def summary_columns(self) -> list[ColumnInfo]:
        """The columns, without the distinct values of those that are plainly not classes."""
        return [
            each
            if each.categorical or is_label_name(each.name)
            else each.model_copy(update={"values": None})
            for each in self.columns
        ]

    def number(self, cell: str) -> float:
        """A cell of a numeric column that has no fault."""
        number = parse_number(cell, self._mark)
        if number is None:
            raise DataError(f"{self.name} changed while it was being read: try again")
        return number

    def _tally(self, header: Sequence[str] | None) -> list["_Tally"]:
        tallies: list[_Tally] = []
        self.count = 0
        for place, cells in self.rows():
            if not tallies:
                tallies = [_Tally(name) for name in _column_names(header, len(cells), self.name)]
            self.count += 1
            for tally, cell in zip(tallies, cells, strict=True):
                tally.add(place, cell, parse_number(cell, self._mark))
        return tallies


def _column_names(header: Sequence[str] | None, width: int, table: str) -> list[str]:
    names = [name or str(at) for at, name in enumerate(header or [""] * width, 1)]
    seen = set()
    for name in names:
        if name.casefold() in seen:
            raise DataError(f'{table} has two columns named "{name}": rename one')
        seen.add(name.casefold())
    return names


@dataclass
class _Tally:
    name: str
    numbers: int = 0
    texts: int = 0
    whole: bool = True
    distinct: set[str | float] | None = field(default_factory=set)
    first_empty: str | None = None
    first_unparsed: tuple[str, str] | None = None

    def add(self, place: str, cell: str, number: float | None) -> None:
        if number is not None:
            self.numbers += 1
            self.whole = self.whole and number.is_integer()
        elif not cell:
            self.first_empty = self.first_empty or place
            return
        else:
            self.first_unparsed = self.first_unparsed or (place, cell)
            if looks_numeric(cell):
                self.numbers += 1
            else:
                self.texts += 1
        if self.distinct is not None:
            self.distinct.add(cell if number is None else number)
            most = MOST_CLASSES if self.texts else _MOST_NUMBERED_CLASSES
            if len(self.distinct) > most or len(cell) > _LONGEST_CLASS_NAME:
                self.distinct = None

    def describe(self, table: str, rows: int) -> ColumnInfo:
        numeric, distinct = self.numbers >= self.texts, self.distinct or set()
        repeats = 0 < len(distinct) <= max(2, rows // 2) and len(distinct) < rows
        names = [value for value in distinct if isinstance(value, str)]
        are_names = not numeric and len(names) == len(distinct) > 0
        return ColumnInfo(
            name=self.name,
            numeric=numeric,
            whole=numeric and self.whole,
            categorical=repeats and (self.whole or not numeric),
            values=sorted(names) if are_names else None,
            fault=self._fault(table, numeric),
        )

    def _fault(self, table: str, numeric: bool) -> str | None:
        if numeric and self.first_unparsed is not None:
            place, cell = self.first_unparsed
            found = f'{table}, {place}: column "{self.name}" holds "{excerpt(cell)}"'
            if looks_numeric(cell):
                return (
                    f"{found}, where the comma or point could mark decimals or thousands: "
                    "write numbers like 1234.5"
                )
            return f"{found}, which is not a finite number: correct the cell, or remove the row"
        if self.first_empty is not None:
            found = f'{table}, {self.first_empty}: column "{self.name}" is empty'
            return f"{found}: fill in the cell, or remove the row"
        return None
