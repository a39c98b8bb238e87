"""Finds how a delimited file splits into fields."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from narrowcast.data.tables.lines import TextFile
from narrowcast.data.tables.numbers import looks_numeric
from narrowcast.data.tables.roles import is_known_name
from narrowcast.errors import DataError

WHITESPACE = " "
UNSPLIT = "\x1f"
"""A separator that text never holds, which leaves one column."""
_SEPARATORS = ("\t", ";", ",", "|")
"""Of those that split equally well the earliest wins, since commas also occur inside values."""
_SAMPLED_LINES = 500
_LONGEST_FIELD = 2**24
_TIGHT_SEPARATOR = re.compile(r"""\t|\||[,;](?!\s|["'”]\s|(?<=\d,)\d{3}\b)""")
"""Punctuation has a space after it, unless it ends a quotation or groups thousands."""


class Record(NamedTuple):
    place: str
    cells: list[str]
    after_blank: bool


class Dialect(NamedTuple):
    delimiter: str
    quoting: Any = csv.QUOTE_MINIMAL

    def records(self, lines: Iterable[str], name: str) -> Iterator[Record]:
        """The records that hold anything."""
        if self.delimiter == WHITESPACE:
            lines = (WHITESPACE.join(line.split()) for line in lines)
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
        reader = csv.reader(lines, **self._asdict(), skipinitialspace=True)
        line, after_blank = 1, False
        try:
            for cells in (list(map(str.strip, fields)) for fields in reader):
                is_hint = line == 1 and cells[:1] in (["sep="], [f"sep={self.delimiter}"])
                if any(cells) and not is_hint:
                    yield Record(f"line {line}", cells, after_blank)
                line, after_blank = reader.line_num + 1, not any(cells)
        except csv.Error as error:
            raise DataError(f"{name}, line {line}: {error}; close the field's quote") from None


def find_dialect(text: TextFile, *, prose: bool, spaced: bool = False) -> Dialect:
    """In `prose` commas are punctuation. With `spaced`, spaces may also separate words."""
    sample = list(islice(text.lines(), _SAMPLED_LINES))
    numbers = _holds_only_numbers(sample)
    is_strict = prose and not numbers
    candidates = [Dialect(each) for each in (("\t",) if is_strict else _SEPARATORS)]
    unquoted = ("\t", WHITESPACE) if numbers or spaced else ("\t",)
    candidates += [Dialect(each, csv.QUOTE_NONE) for each in unquoted]
    shares = {each: _even_rows(each, sample, text.name, is_strict) for each in candidates}
    best = max(candidates, key=shares.__getitem__)
    if not shares[best]:
        return Dialect(UNSPLIT, csv.QUOTE_NONE) if prose else _quoted_if_sound(text, UNSPLIT)
    return _quoted_if_sound(text, "\t") if best.delimiter == "\t" else best


def is_prose(text: TextFile) -> bool:
    """Whether a file's lines are sentences, in which commas and semicolons are punctuation."""
    lines = [line for line in islice(text.lines(), _SAMPLED_LINES) if line.strip()]
    parts = [[part.strip(' "\n') for part in re.split("[,;\t|]", line)] for line in lines]
    if all(len(each) == 1 for each in parts):
        return False  # it may be a table of one column, and is read alike
    is_header = any(map(is_known_name, parts[0])) and all(len(p.split()) < 3 for p in parts[0])
    rows = sum(
        bool(_TIGHT_SEPARATOR.search(line)) or looks_numeric(each[0]) or looks_numeric(each[-1])
        for line, each in zip(lines, parts, strict=True)
    )
    return not is_header and 2 * rows < len(lines)


def usual_width(records: Sequence[Record]) -> int:
    # A title and a few lines of details may outnumber the rows of a short table.
    widths = Counter(len(record.cells) for record in records[len(records) // 3 :])
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _even_rows(dialect: Dialect, sample: list[str], name: str, all_or_none: bool) -> int:
    """How many records split into the usual number of fields, if that is more than one."""
    records = list(dialect.records(sample, name))
    width = usual_width(records)
    even = sum(len(record.cells) == width for record in records)
    return 0 if width == 1 or (all_or_none and even < len(records)) else even


def _holds_only_numbers(sample: list[str]) -> bool:
    lines = [line for line in sample if line.strip()][-20:]
    spaced = str.maketrans("".join(_SEPARATORS), " " * len(_SEPARATORS))
    return all(all(map(looks_numeric, line.translate(spaced).split())) for line in lines[1:])


def _quoted_if_sound(text: TextFile, separator: str) -> Dialect:
    """Many tab-separated files quote nothing, so a text may start with a quote of its own."""
    rows = csv.reader(text.lines(), delimiter=separator, strict=True, skipinitialspace=True)
    with suppress(csv.Error):
        if not any("\n" in field and separator in field for row in rows for field in row):
            return Dialect(separator)
    return Dialect(separator, csv.QUOTE_NONE)
