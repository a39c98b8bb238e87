"""Tells a table from lines of prose, and splits it in the dialect that CleverCSV finds."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from narrowcast.data.files import File
from narrowcast.data.tables.roles import is_known_name
from narrowcast.errors import DataError

Lines = Callable[[], Iterable[str]]
PADDING = " \n\x1a\ufeff"
"""Files that were joined keep their byte-order marks, and DOS ends a file with Ctrl-Z."""
_UNSPLIT, _SEPARATORS = "\x1f", "\t;,|"
_SAMPLED_LINES, _SAMPLED_LETTERS, _LONGEST_FIELD = 100, 30_000, 2**24
_VALUE = re.compile(r'"[^"]*"|\de|[-+.\d]|\b(na|nan|inf|true|false)\b', re.IGNORECASE)
_QUOTED_NAMES = re.compile(r'"[^"\n]*"(?:([^\w"\n]+)"[^"\n]*")+$', re.MULTILINE)
_ROW = re.compile(r"""[\t|]|[,;](?!\s|["'”]\s|(?<=\d,)\d{3}\b)|^[\d.]+[,;]|[,;] *[-\d.]+$""")
"""Punctuation has a space after it, unless it ends a quotation or groups thousands."""


class Record(NamedTuple):
    line: int
    cells: list[str]


def split_records(file: File, lines: Lines, spaced: bool) -> tuple[str, Iterator[Record]] | None:
    """Return a table's separator and its records, or None for prose."""
    import clevercsv

    sample = "".join(islice(filter(str.strip, lines()), _SAMPLED_LINES))[:_SAMPLED_LETTERS]
    if (candidates := _separators(file, sample, spaced)) is None:
        return None
    sample += "".join(islice((line[:999] for line in lines() if '\\"' in line), 20))
    found = clevercsv.Detector().detect(sample, delimiters=candidates) if candidates else None
    separator = found.delimiter if found and found.delimiter in candidates else _UNSPLIT
    escape = '\\"' if found and found.escapechar == "\\" else '""'  # as R writes a quote

    def parse(*, strict: bool = False, quote: str | None = '"') -> Iterator[Record]:
        source = (line.replace(escape, '""').strip(PADDING) + "\n" for line in lines())
        options = {"delimiter": separator, "quotechar": quote, "strict": strict}
        rows, line = csv.reader(source, skipinitialspace=True, **options), 1  # type: ignore[arg-type]
        try:
            for cells in rows:
                yield Record(line, list(map(str.strip, cells)))
                line = rows.line_num + 1
        except csv.Error as error:
            raise DataError(f"{file.name}, line {line}: {error}; close the field's quote") from None

    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    with suppress(DataError):  # many files with tabs quote nothing, yet have texts in quotes
        cells = (cell for record in parse(strict=True) for cell in record.cells)
        if separator in ";,|" or not any("\n" in each and "\t" in each for each in cells):
            return separator, parse()
    return separator, parse(quote=None)


def _separators(file: File, sample: str, spaced: bool) -> list[str] | None:
    """Return the characters that may separate a file's fields, or None if it holds sentences."""
    if names := _QUOTED_NAMES.match(sample):
        if len(separator := names[1].strip(" ") or " ") > 1:
            raise DataError(f'{file.name} has "{separator}" between fields: use one character')
        return [separator]
    lines, left = sample.splitlines(), _VALUE.sub("", sample.replace('\\"', "")).splitlines()
    usual = [each for each in _SEPARATORS if each in sample]
    if 2 * len(bare := [line for line in left if not re.search(r"\w", line)]) >= len(left):
        between = set(re.findall(r"[\t -~]", "".join(bare)))  # it has only numbers and quoted texts
        return sorted(between.intersection(usual) or between - {'"'})
    if len(words := lines[0].split(" ")) > 1 and all(map(is_known_name, words)):
        return [" "]
    if spaced or not (file.suffix == ".txt" or (file.is_lone and usual)):
        return usual + [" "] * (spaced and 2 * sum(not {*usual} & {*x} for x in lines) > len(lines))
    first = [cell.strip(' "') for cell in re.split(f"[{_SEPARATORS}]", lines[0])]
    is_header = (
        first[1:] and any(map(is_known_name, first)) and all(c.count(" ") < 2 for c in first)
    )
    rows = [line for line in lines if (_ROW.search(line) if file.is_lone else "\t" in line)]
    return usual if is_header or 2 * len(rows) >= len(lines) else None
