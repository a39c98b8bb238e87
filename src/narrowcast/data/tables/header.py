"""Tells a table's header from its title, and from its first row of data."""

import re
from collections.abc import Sequence
from itertools import pairwise

from narrowcast.data.tables.dialect import Record
from narrowcast.data.tables.numbers import looks_numeric
from narrowcast.data.tables.roles import is_known_name, is_label_name

_SEARCHED_RECORDS = 20
_NO_VALUE = re.compile(r"-?(nan|inf|infinity)|n/a|null|#[a-z/0]+[!?]?|[-?]", re.IGNORECASE)
_NAME = re.compile(r"[^\W\d][\w-]*( [\w-]+)?")


def find_start(sample: Sequence[Record], width: int) -> tuple[int, bool]:
    """The position of the table's first record, and whether that is a header."""
    body = [record.cells for record in sample if len(record.cells) == width]
    columns = [[cell for cell in column if cell] for column in zip(*body, strict=True)]
    filled = [at for at, cells in enumerate(columns) if 2 * len(cells) > len(body)]
    numeric = [at for at in filled if _mostly_numbers(columns[at])]

    def is_full(cells: Sequence[str]) -> bool:
        # pandas leaves the name of its index, the first column, empty.
        return len(cells) >= max(filled, default=0) + 1 and all(cells[at] for at in filled if at)

    def is_data(cells: Sequence[str]) -> bool:
        return len(cells) == width and any(looks_numeric(cells[at]) for at in numeric)

    def is_header(cells: Sequence[str]) -> bool:
        if not is_full(cells) or len(cells) > width + 1:
            return False
        if _names_by_number(cells, columns):
            return True
        if numeric:
            return not any(
                looks_numeric(cells[at]) or _NO_VALUE.fullmatch(cells[at]) for at in numeric
            )
        return _names_text_columns(cells, columns)

    ranked = []
    for at, record in enumerate(sample[:_SEARCHED_RECORDS]):
        above = [each.cells for each in sample[:at] if is_full(each.cells)]
        known = any(map(is_known_name, record.cells))
        rows_above = sum(map(is_data, above)) if numeric else len(above)
        if is_header(record.cells) and rows_above <= 2 * (known and record.after_blank) + known:
            distinct = len(set(record.cells)) >= len(filled)
            ranked.append(((known, distinct, record.after_blank, -at), at))
    if ranked:
        return max(ranked)[1], True
    followers = enumerate(pairwise(sample))
    start = next((at for at, (own, below) in followers if not _is_title(own.cells, below)), 0)
    return start if len(filled) > 1 else 0, False


def _mostly_numbers(cells: Sequence[str]) -> bool:
    lower_half = cells[len(cells) // 2 :]
    return 2 * sum(map(looks_numeric, lower_half)) >= max(len(lower_half), 1)


def _names_by_number(cells: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Numbers name columns as pandas counts them, or as years do beside the labels' name."""
    numbers = [cell for cell in cells if looks_numeric(cell)]
    words = [(c, own) for c, own in zip(cells, columns, strict=False) if c and not looks_numeric(c)]
    if not numbers or any(own.count(cell) > 1 for cell, own in words):
        return False
    is_counted = numbers == [str(at) for at in range(len(numbers))] and len(numbers) > 2
    return is_counted or any(is_label_name(cell) for cell, _ in words)


def _names_text_columns(cells: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Without numbers to go by: a usual name, or short names above longer texts."""
    named = [(cell, column) for cell, column in zip(cells, columns, strict=False) if cell]
    if not all(_NAME.fullmatch(cell) and column.count(cell) <= 1 for cell, column in named):
        return False
    lengths = [sum(map(len, column)) / len(column) / len(cell) for cell, column in named if column]
    return any(map(is_known_name, cells)) or max(lengths, default=0) > 2


def _is_title(cells: Sequence[str], below: Record) -> bool:
    """A lone text. Padded with separators, it could be a faulty row unless a blank one follows."""
    is_alone = len(cells) == 1 or (not any(cells[1:]) and below.after_blank)
    return is_alone and not looks_numeric(cells[0])
