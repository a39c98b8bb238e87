"""Tells a table from lines of prose, and finds how its lines split into fields."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from narrowcast.data.files import File
from narrowcast.data.tables.roles import is_known_name
from narrowcast.errors import DataError

Lines = Callable[[], Iterable[str]]
PADDING = " \n\x1a\ufeff"
"""Files that were joined keep their byte-order marks, and DOS ends a file with Ctrl-Z."""
_UNSPLIT, _SEPARATORS = "\x1f", "\t;,|"
"""Of those that split equally well the earliest wins, since commas also occur inside values."""
_DOUBLED, _ESCAPED = '""', '\\"'
_SAMPLED_LINES, _LONGEST_FIELD = 200, 2**24
_VALUE = re.compile(r'"[^"]*"|\de|[-+.\d]|\b(na|nan|inf|true|false)\b', re.IGNORECASE)
_QUOTED_NAMES = re.compile(r'"[^"\n]*"(?:([^\w"\n]+)"[^"\n]*")+$', re.MULTILINE)
_ROW = re.compile(r"""[\t|]|[,;](?!\s|$|["'”]\s|(?<=\d,)\d{3}\b)|^[\d.]+[,;]|[,;] *[-\d.]+$""")
"""Punctuation has a space after it, unless it ends a quotation or groups thousands."""


class Record(NamedTuple):
    line: int
    cells: list[str]


class Dialect(NamedTuple):
    separator: str
    inner_quote: str | None
    """This is how a quoted field writes a quote of its own, or None if no field is quoted."""

    def records(self, lines: Iterable[str], name: str, strict: bool = False) -> Iterator[Record]:
        lines = (line.expandtabs(1) for line in lines) if self.separator == " " else lines
        inner = self.inner_quote or _DOUBLED
        source = (line.replace(inner, _DOUBLED).strip(PADDING) + "\n" for line in lines)
        style: Any = {"delimiter": self.separator, "quotechar": self.inner_quote and '"'}
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
        rows, line = csv.reader(source, skipinitialspace=True, strict=strict, **style), 1
        try:
            for cells in rows:
                yield Record(line, list(map(str.strip, cells)))
                line = rows.line_num + 1
        except csv.Error as error:
            raise DataError(f"{name}, line {line}: {error}; close the field's quote") from None


def find_dialect(file: File, lines: Lines, spaced: bool) -> Dialect | None:
    """Return None for prose. With `spaced`, spaces may also separate words."""
    sample = list(islice(filter(str.strip, lines()), _SAMPLED_LINES))
    if (candidates := _separators(file, "".join(sample).replace(_ESCAPED, ""), spaced)) is None:
        return None

    def even_rows(dialect: Dialect) -> int:
        records = list(dialect.records(sample, file.name))
        width = usual_width(records)
        return sum(len(record.cells) == width > 1 for record in records)

    dialects = (Dialect(c, q) for c in [_UNSPLIT, *candidates] for q in _quotings(c))
    separator = max(dialects, key=even_rows).separator
    for quote in (_DOUBLED, _ESCAPED) if any('"' in line for line in lines()) else ():
        with suppress(DataError):
            records = Dialect(separator, quote).records(lines(), file.name, strict=True)
            if not any("\n" in c and "\t" in c for record in records for c in record.cells):
                return Dialect(separator, quote)
    return Dialect(separator, _quotings(separator)[-1])


def usual_width(records: Sequence[Record]) -> int:
    # A title and a few lines of details may outnumber the rows of a short table.
    widths = Counter(len(record.cells) for record in records[len(records) // 3 :])
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _quotings(separator: str) -> tuple[str | None, ...]:
    """R escapes a quote. Many files with tabs quote nothing, yet have texts that start with one."""
    return (_ESCAPED, _DOUBLED, None) if separator in f"\t {_UNSPLIT}" else (_ESCAPED, _DOUBLED)


def _separators(file: File, sample: str, spaced: bool) -> list[str] | None:
    """Return the characters that may separate a file's fields, or None if it holds sentences."""
    usual = [each for each in _SEPARATORS if each in sample]
    if names := _QUOTED_NAMES.match(sample):  # as R writes them, with any separator
        between = [each for each in usual if each in names[1]] or [names[1].strip(" ") or " "]
        if len(between[0]) > 1:
            raise DataError(f'{file.name} has "{between[0]}" between fields: use one character')
        return between
    lines, left = sample.strip().split("\n"), _VALUE.sub("", sample).splitlines()
    if 2 * len(bare := [line for line in left if not re.search(r"\w", line)]) >= len(left):
        # It has only numbers and quoted texts, so a sign after its first text is a separator.
        signs = re.findall(r'^"[^"]*"([^\w\s"])', sample, re.MULTILINE)[:1]
        return [each for each in (*usual, " ", *signs) if each in "".join(bare)]
    if len(words := lines[0].split(" ")) > 1 and all(map(is_known_name, words)):
        return [" "]
    if spaced or not (file.suffix == ".txt" or (file.is_lone and usual)):
        return usual + [" "] * spaced
    first = [cell.strip(' "') for cell in re.split(f"[{_SEPARATORS}]", lines[0])]
    is_header = any(map(is_known_name, first)) and all(cell.count(" ") < 2 for cell in first)
    rows = [x for x in map(str.strip, lines) if (_ROW.search(x) if file.is_lone else "\t" in x)]
    is_table = (is_header and (file.is_lone or len(first) > 1)) or 2 * len(rows) >= len(lines)
    return usual if is_table else None
