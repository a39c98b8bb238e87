"""CSV, TSV and plain lines of text."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, tee, zip_longest

import numpy as np

from narrowcast.data.files import File
from narrowcast.data.summary import Caveat
from narrowcast.data.tables.dialect import PADDING, Lines, find_dialect, usual_width
from narrowcast.data.tables.header import find_header
from narrowcast.data.tables.lines import note_encoding, read_lines
from narrowcast.data.tables.numbers import looks_numeric
from narrowcast.data.tables.roles import is_known_name
from narrowcast.data.tables.table import PLACE, Row, Table, text_table
from narrowcast.errors import DataError
from narrowcast.errors.wording import excerpt, listed

_SAMPLED_RECORDS, _SUMMED_COLUMNS = 200, 32
_TOTAL = re.compile(r"(?P<anywhere>(sub[ -]?|grand )?totals?):?|(sum|average|avg|mean):?", re.I)
_TOTALS = Caveat("Rows of totals were left out of {}: {}.")
_HEADERS = "Repeats of the header were left out of {}: {}."
_JOINED = "Quotes join several lines of {} into one row: {}."


def read_delimited(
    file: File, *, names_file: Callable[[str], bool] | None = None, lines: Lines | None = None
) -> Table:
    """A list of files may have spaces between fields, and a row that `names_file` is no header."""
    name, lines, notes = file.name, lines or partial(read_lines, file), note_encoding(file)
    if (dialect := find_dialect(file, lines, spaced=names_file is not None)) is None:
        texts = ((f"line {at}", [line.strip(PADDING)]) for at, line in enumerate(lines(), 1))
        return text_table(name, None, (row for row in texts if _holds_data(row[1])), notes)
    records = (each for each in dialect.records(lines(), name) if _holds_data(each.cells))
    if not (sample := list(islice(records, _SAMPLED_RECORDS))):
        raise DataError(f"{name} holds only blank lines: export it again")
    start, header = find_header(sample, width := usual_width(sample))
    for at, (_, cells) in enumerate(sample[: start + bool(header)]):
        if names_file and any(not is_known_name(cell) and names_file(cell) for cell in cells):
            start, header = at, None
            break
    first, body = sample[start], sample[start + bool(header) :]
    if start:
        notes.append(Caveat(f"The lines of {name} above line {first.line} were left out."))
    if header and (any(map(looks_numeric, header)) or not any(map(is_known_name, header))):
        notes.append(f"The header of {name} is line {first.line}.")
    common = {c for c, uses in Counter(c for r in body for c in r.cells).items() if c and uses > 1}
    noted: dict[str, list[str]] = defaultdict(list)

    def rows() -> Iterator[Row]:
        own, ahead = tee(chain(body, records))
        for (line, cells), later in zip_longest(own, islice(ahead, 2, None)):
            place = f"line {line}"
            if _is_total(cells, is_footer=later is None and cells[0] not in common):
                noted[_TOTALS].append(place)
            elif header and cells == first.cells:  # two exports were joined
                noted[_HEADERS].append(place)
            else:
                if "\n" in (whole := dialect.separator.join(cells)):
                    parts = [each.split(dialect.separator) for each in whole.split("\n")]
                    _check_quotes(cells, parts, common, f"{name}, {place}", _JOINED in noted)
                    noted[_JOINED].append(place)
                if len(cells) < width or any(cells[width:]):
                    raise DataError(
                        f'{name}, {place} ("{excerpt(cells[0], 30)}") has {len(cells)} fields '
                        f"where most rows have {width}: complete the row, close its quote, or "
                        "quote the fields that hold the separator"
                    )
                yield place, cells[:width]

    table = text_table(name, header, rows(), notes)
    if names_file is None and (total := _unnamed_total(table)) is not None:
        noted[_TOTALS].append(table.cells(PLACE)[total])
        table = table.only(np.arange(table.count) != total)
    table.notes += [type(note)(note.format(name, listed(each))) for note, each in noted.items()]
    return table


def _holds_data(cells: list[str]) -> bool:
    """Excel's hint at the separator and a Markdown fence count as blank lines."""
    return not re.fullmatch(r"(sep=.?|```[a-z]*)?", "".join(cells).strip())


def _is_total(cells: list[str], is_footer: bool) -> bool:
    title = _TOTAL.fullmatch(next(filter(None, cells)))
    numbers = sum(map(looks_numeric, cells)) if title else 0
    return numbers > 0 if is_footer else bool(title and title["anywhere"]) and numbers > 1


def _check_quotes(
    cells: list[str], lines: list[list[str]], common: set[str], place: str, is_usual: bool
) -> None:
    """Refuse a row whose lines are rows themselves: they have its numbers and classes in place."""
    own, *kinds = ([looks_numeric(c) or c.strip() in common for c in x] for x in (cells, *lines))
    alike = [each for each in kinds if len(each) == len(own) and each == list(map(max, each, own))]
    chance = 2 if is_usual else 1  # among many texts of several lines, one may end one in `1,200`
    if len(alike) > max(chance, len(lines) / 2) and any(map(all, zip(*alike, strict=True))):
        raise DataError(
            f"{place}: a quote opens and swallows {len(lines) - 1} more lines, which look like "
            'rows: remove it, or quote the cell and write each " in it as ""'
        )


def _unnamed_total(table: Table) -> int | None:
    """Return the position of a last or first row that is the sum of the others in most columns."""
    numbers = [table.numbers(c.name) for c in table.columns[:_SUMMED_COLUMNS] if c.numeric]
    for at in (table.count - 1, 0):
        pairs = [(each[at], np.delete(each, at)) for each in numbers if abs(each[at]) > 0]
        sums = [(own, rest) for own, rest in pairs if np.isclose(own, np.nansum(rest), rtol=0.01)]
        stands_out = any(not (2 * abs(rest) >= abs(own)).any() for own, rest in sums)
        if stands_out and 2 * len(sums) >= len(pairs):
            return at
    return None
