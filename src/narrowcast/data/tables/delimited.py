"""CSV, TSV and plain lines of text."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

from narrowcast.data.files import File
from narrowcast.data.tables.dialect import (
    UNSPLIT,
    Record,
    find_dialect,
    reads_as_prose,
    usual_width,
)
from narrowcast.data.tables.header import find_start
from narrowcast.data.tables.lines import TextFile
from narrowcast.data.tables.numbers import looks_numeric
from narrowcast.data.tables.table import Row, Table
from narrowcast.errors import DataError
from narrowcast.wording import excerpt

_SAMPLED_RECORDS = 200
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_INDEX = "index"


def read_delimited(
    file: File, *, spaced: bool = False, is_key: Callable[[str], bool] = lambda cell: False
) -> Table:
    """With `spaced`, a .txt file is a table too, and spaces may separate its fields.

    A record with a cell that passes `is_key` is data, however much it looks like a header.
    """
    text = TextFile(file)
    prose = not spaced and (file.suffix == ".txt" or (file.is_lone and reads_as_prose(text)))
    dialect = find_dialect(text, prose=prose, spaced=spaced)
    sample = list(islice(dialect.records(text.lines(), file.name), _SAMPLED_RECORDS))
    if not sample:
        raise DataError(f"{file.name} holds only blank lines: export it again")
    width = usual_width(sample[len(sample) // 3 :])
    is_plain = prose and dialect.separator == UNSPLIT
    start, has_header = (0, False) if is_plain else find_start(sample, width)
    if keyed := [at for at in range(start + has_header) if any(map(is_key, sample[at].cells))]:
        start, has_header = keyed[0], False
    notes = list(text.notes)
    if start:
        notes.append(f"The lines of {file.name} above line {sample[start].line} were left out.")
    header = _fit_header(sample[start].cells, width) if has_header else None

    def records() -> Iterator[Record]:
        return islice(dialect.records(text.lines(), file.name), start + has_header, None)

    end = None
    if width > 1 and (total := _total_row(records())) is not None:
        end = total.line
        notes.append(f"Line {end} of {file.name} holds totals, and was left out.")

    def rows() -> Iterator[Row]:
        for record in records():
            # A header that comes again marks where two exports were joined.
            if record.line != end and not (has_header and record.cells == sample[start].cells):
                yield f"line {record.line}", _fit_row(record, width, file.name)

    return Table(file.name, header, rows, notes)


def _fit_header(names: list[str], width: int) -> list[str]:
    names = [*names, *[""] * width][:width]
    return [_INDEX, *names[1:]] if names[0] in ("", "Unnamed: 0") and _INDEX not in names else names


def _fit_row(record: Record, width: int, name: str) -> list[str]:
    cells = record.cells
    if len(cells) < width or any(cells[width:]):
        remedy = "quote the fields that hold the separator"
        if len(cells) < width:
            remedy = "complete or remove the row, or close its quote"
        raise DataError(
            f'{name}, line {record.line} ("{excerpt(cells[0], 30)}") has {len(cells)} fields '
            f"where most rows have {width}: {remedy}"
        )
    return cells[:width]


def _total_row(records: Iterator[Record]) -> Record | None:
    last = max(records, key=lambda record: record.line, default=None)
    if last is None or not any(map(looks_numeric, last.cells)):
        return None
    return last if _TOTAL.fullmatch(next(filter(None, last.cells))) else None
