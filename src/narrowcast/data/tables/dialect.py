"""Finds how a delimited file splits into fields."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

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


@dataclass(frozen=True)
class Record:
    place: str
    cells: list[str]
    after_blank: bool


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True

    def records(self, lines: Iterable[str], name: str) -> Iterator[Record]:
        """The records that hold anything."""
        after_blank = False
        for line, fields in self._split(lines, name):
            cells = [field.strip() for field in fields]
            is_hint = line == 1 and cells[:1] in (["sep="], [f"sep={self.separator}"])
            if any(cells) and not is_hint:
                yield Record(f"line {line}", cells, after_blank)
            after_blank = not any(cells)

    def _split(self, lines: Iterable[str], name: str) -> Iterator[tuple[int, list[str]]]:
        if not self.quoted:
            separator = None if self.separator == WHITESPACE else self.separator
            yield from ((at, line.split(separator)) for at, line in enumerate(lines, 1))
            return
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        start = 1
        try:
            for fields in reader:
                yield start, fields
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{name}, line {start}: {error}; close the field's quote") from None


def find_dialect(text: TextFile, *, prose: bool, spaced: bool = False) -> Dialect:
    """In `prose` commas are punctuation. With `spaced`, spaces may also separate words."""
    sample = list(islice(text.lines(), _SAMPLED_LINES))
    numbers = _holds_only_numbers(sample)
    is_strict = prose and not numbers
    candidates = [Dialect(each) for each in (("\t",) if is_strict else _SEPARATORS)]
    candidates.append(Dialect("\t", quoted=False))
    if numbers or spaced:
        candidates.append(Dialect(WHITESPACE, quoted=False))
    shares = {each: _even_rows(each, sample, text.name, is_strict) for each in candidates}
    best = max(candidates, key=shares.__getitem__)
    if not shares[best]:
        return Dialect(UNSPLIT, quoted=not prose and _quotes_are_sound(text, UNSPLIT))
    return Dialect("\t", _quotes_are_sound(text, "\t")) if best.separator == "\t" else best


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


def _quotes_are_sound(text: TextFile, separator: str) -> bool:
    """Many tab-separated files quote nothing, so a text may start with a quote of its own."""
    try:
        rows = csv.reader(text.lines(), delimiter=separator, strict=True, skipinitialspace=True)
        return not any("\n" in field and separator in field for row in rows for field in row)
    except csv.Error:
        return False
