"""Tells a table's header from its title, and from its first row of data."""

import re
from collections.abc import Sequence
from itertools import pairwise

from narrowcast.data.tables.dialect import Record
from narrowcast.data.tables.numbers import looks_numeric
from narrowcast.data.tables.roles import INDEX, is_known_name, is_label_name

_NO_VALUE = re.compile(r"-?(nan?|inf|infinity)|n/a|null|#[a-z/0]+[!?]?|[-?]", re.IGNORECASE)
_NAME = re.compile(r"([^\W\d][\w.-]*( [\w-]+)?)?")


def find_header(sample: Sequence[Record], width: int) -> tuple[int, list[str] | None]:
    """Return the position of the table's first record, and its names if it is a header."""
    columns = list(zip(*(each.cells for each in sample if len(each.cells) == width), strict=True))
    lower = [[*filter(None, column[len(column) // 3 :])] for column in columns]
    filled = [at for at in range(1, width) if 3 * len(lower[at]) > len(columns[at])]
    numeric = [at for at, own in enumerate(lower) if 2 * sum(map(looks_numeric, own)) > len(own)]
    has_row_names = len(set(columns[0])) == len(columns[0])

    def is_full(cells: Sequence[str]) -> bool:
        return len(cells) > max(filled, default=0) and all(cells[at] for at in filled)

    def is_header(cells: Sequence[str]) -> bool:
        if not is_full(cells) or len(cells) > width:
            return False
        numbers = [cell for cell in cells if looks_numeric(cell)]
        words = [(c, own) for c, own in zip(cells, columns, strict=False) if c and c not in numbers]
        is_once = all(own.count(cell) <= 1 for cell, own in words)
        is_counted = len(numbers) > 2 and numbers == [str(at) for at in range(len(numbers))]
        if numbers and is_once and (is_counted or any(is_label_name(c) for c, _ in words)):
            return True  # as pandas numbers columns, or years beside the labels' name
        if typed := [cell for at, cell in enumerate(cells) if at in numeric]:
            return not any(cell in numbers or _NO_VALUE.fullmatch(cell) for cell in typed)
        # Without numbers to go by, it takes a usual name, or short names above longer texts.
        is_brief = any(sum(map(len, own)) > 2 * len(cell) * len(own) for cell, own in words)
        is_named = is_brief or any(map(is_known_name, cells))
        return is_once and is_named and all(map(_NAME.fullmatch, cells))

    # A header may follow a title, and lines of details that look like rows.
    start = next((at for at, each in enumerate(sample) if is_full(each.cells)), 0)
    ranked = []
    for at, (line, cells) in enumerate(sample[: start + 4]):
        cells = cells[cells[0] == "#" and any(cells[width:]) :]  # NumPy writes that before it
        is_known = any(map(is_known_name, cells))
        is_apart = at > 0 and sample[at - 1].line < line - 1
        is_short = len(cells) == width - 1 and at == start - 1 and has_row_names
        are_names = len(cells) > 1 and all(map(_NAME.fullmatch, cells))
        if is_short and (is_known or are_names or columns[0][0] == "1"):
            cells = ["", *cells]  # R gives the column of row names no name
        if is_header(cells) and at <= start + is_known + 2 * (is_known and is_apart):
            ranked.append(((is_known, not is_short, len(set(cells)), is_apart, -at), at, cells))
    if not ranked:
        starts = (at for at, pair in enumerate(pairwise(sample)) if not _is_title(*pair))
        return min(start, next(starts, 0)), None
    _, at, (first, *others) = max(ranked)
    is_index = first in ("", "Unnamed: 0") and INDEX not in others
    return at, [INDEX if is_index else first.removeprefix("# "), *others, *[""] * width][:width]


def _is_title(own: Record, below: Record) -> bool:
    """A lone text. Padded with separators, it could be a faulty row unless a blank one follows."""
    return len(own.cells) == 1 or (not any(own.cells[1:]) and below.line > own.line + 1)
