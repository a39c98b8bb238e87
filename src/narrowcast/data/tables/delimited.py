"""CSV, TSV and plain lines of text."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice, tee, zip_longest

import numpy as np

from narrowcast.data.summary import Caveat
from narrowcast.data.tables.dialect import UNSPLIT, Record, find_dialect, is_prose, usual_width
from narrowcast.data.tables.header import find_start
from narrowcast.data.tables.lines import TextFile
from narrowcast.data.tables.numbers import looks_numeric
from narrowcast.data.tables.roles import INDEX, is_known_name
from narrowcast.data.tables.table import PLACE, Row, Table
from narrowcast.errors import DataError
from narrowcast.wording import excerpt, listed

_SAMPLED_RECORDS, _SUMMED_COLUMNS = 200, 32
_TOTAL = re.compile(r"(?P<anywhere>(sub[ -]?|grand )?totals?):?|(sum|average|avg|mean):?", re.I)
_TOTALS = Caveat("Rows of totals were left out of {}: {}.")
_HEADERS = "Repeats of the header were left out of {}: {}."
_JOINED = "Quotes join several lines of {} into one row: {}."


def read_delimited(
    text: TextFile, *, spaced: bool = False, is_key: Callable[[str], bool] = lambda cell: False
) -> Table:
    """With `spaced`, a .txt file is a table too, and spaces may separate its fields.

    A record with a cell that passes `is_key` is data, however much it looks like a header.
    """
    name, file = text.name, text.file
    prose = not spaced and (file.suffix == ".txt" or (file.is_lone and is_prose(text)))
    dialect = find_dialect(text, prose=prose, spaced=spaced)
    sample = list(islice(dialect.records(text.lines(), name), _SAMPLED_RECORDS))
    if not sample:
        raise DataError(f"{name} holds only blank lines: export it again")
    width, is_plain = usual_width(sample), prose and dialect.delimiter == UNSPLIT
    start, has_header = (0, False) if is_plain else find_start(sample, width)
    if keyed := [at for at in range(start + has_header) if any(map(is_key, sample[at].cells))]:
        start, has_header = keyed[0], False
    first, notes = sample[start], [*text.notes]
    if start:
        notes.append(Caveat(f"The lines of {name} above {first.place} were left out."))
    is_doubtful = any(map(looks_numeric, first.cells)) or not any(map(is_known_name, first.cells))
    if has_header and is_doubtful:
        notes.append(f"The header of {name} is {first.place}.")
    uses = Counter(cell for record in sample[start + has_header :] for cell in record.cells)
    common = {cell for cell, count in uses.items() if cell and count > 1}
    noted: dict[str, list[str]] = defaultdict(list)

    def rows() -> Iterator[Row]:
        records, ahead = tee(islice(dialect.records(text.lines(), name), start + has_header, None))
        for record, later in zip_longest(records, islice(ahead, 2, None)):
            if _is_total(record, later is None and record.cells[0] not in common):
                noted[_TOTALS].append(record.place)
            elif has_header and record.cells == first.cells:  # two exports were joined
                noted[_HEADERS].append(record.place)
            else:
                if "\n" in "".join(record.cells):
                    _check_quotes(record, dialect.delimiter, common, name, _JOINED in noted)
                    noted[_JOINED].append(record.place)
                yield record.place, _fit_row(record, width, name)

    header = _fit_header(first.cells, width) if has_header else None
    table = Table(name, header, rows(), notes)
    if not spaced and (total := _unnamed_total(table)):
        table = Table(name, header, (row for row in table.rows() if row[0] != total), notes)
        noted[_TOTALS].append(total)
    table.notes += [type(note)(note.format(name, listed(each))) for note, each in noted.items()]
    return table


def _fit_header(cells: list[str], width: int) -> list[str]:
    """NumPy writes `# ` before the names, and pandas gives its index none."""
    first, *others = cells[cells[0] == "#" and any(cells[width:]) :]
    is_index = first in ("", "Unnamed: 0") and INDEX not in others
    return [INDEX if is_index else first.removeprefix("# "), *others, *[""] * width][:width]


def _is_total(record: Record, is_footer: bool) -> bool:
    title = _TOTAL.fullmatch(next(filter(None, record.cells)))
    numbers = sum(map(looks_numeric, record.cells)) if title else 0
    return numbers > 0 if is_footer else bool(title and title["anywhere"]) and numbers > 1


def _fit_row(record: Record, width: int, name: str) -> list[str]:
    cells = record.cells
    if len(cells) < width or any(cells[width:]):
        remedy = "quote the fields that hold the separator"
        if len(cells) < width:
            remedy = "complete or remove the row, or close its quote"
        raise DataError(
            f'{name}, {record.place} ("{excerpt(cells[0], 30)}") has {len(cells)} fields '
            f"where most rows have {width}: {remedy}"
        )
    return cells[:width]


def _check_quotes(record: Record, separator: str, common: set[str], name: str, usual: bool) -> None:
    """Refuse a row whose lines are rows themselves: they have its numbers and classes in place."""
    lines = [line.split(separator) for line in separator.join(record.cells).split("\n")]
    own, *kinds = (
        [looks_numeric(cell) or cell.strip() in common for cell in cells]
        for cells in (record.cells, *lines)
    )
    alike = [each for each in kinds if len(each) == len(own) and each == list(map(max, each, own))]
    chance = 2 if usual else 1  # among many texts of several lines, one may end a line in `1,200`
    if len(alike) > max(chance, len(lines) / 2) and any(map(all, zip(*alike, strict=True))):
        raise DataError(
            f"{name}, {record.place}: a quote opens and swallows {len(lines) - 1} more lines, "
            'which look like rows: remove it, or quote the cell and write each " in it as ""'
        )


def _unnamed_total(table: Table) -> str | None:
    """Return the place of a last or first row that is the sum of the others in most columns."""
    numbers = [table.numbers(c.name) for c in table.columns[:_SUMMED_COLUMNS] if c.numeric]
    for at in (-1, 0):
        pairs = [(each[at], np.delete(each, at)) for each in numbers if abs(each[at]) > 0]
        sums = [(own, rest) for own, rest in pairs if np.isclose(own, np.nansum(rest), rtol=0.01)]
        stands_out = any(not (2 * abs(rest) >= abs(own)).any() for own, rest in sums)
        if stands_out and 2 * len(sums) >= len(pairs):
            return table.cells(PLACE)[at]
    return None
