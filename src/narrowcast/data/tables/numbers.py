"""Reads numbers as spreadsheets write them, and refuses to guess."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

Mark = Literal[".", ",", None]
"""A file's decimal mark; None where no number in it settles that."""

_TRUTHS = {"true": "1", "false": "0"}
_NUMBER = r"[-+]?(?=[.,]?\d)(\d*|[1-9]\d{0,2}([%s' ]\d{3})+)([%s]\d*)?(e[-+]?\d+)?"
_STYLES = {".": re.compile(_NUMBER % (",", ".")), ",": re.compile(_NUMBER % (".", ","))}


def looks_numeric(cell: str) -> bool:
    """Whether a cell is a number under some decimal mark."""
    return bool(_marks(_tidy(cell)))


def find_decimal_mark(cells: Iterable[str]) -> Mark:
    """A point wins where a file has both, which makes each decimal comma a fault."""
    settled = {marks[0] for marks in map(_marks, map(_tidy, cells)) if len(marks) == 1}
    return "." if "." in settled else "," if settled else None


def parse_number(cell: str, mark: Mark) -> float | None:
    """Return a finite number, or None. Without a mark, 1,234 may be a thousand times 1.234."""
    if not _STYLES[mark or "."].fullmatch(text := _tidy(cell)) or (not mark and "," in text):
        return None
    number = float(re.sub("[.' ]" if mark == "," else "[,' ]", "", text).replace(",", "."))
    return number if math.isfinite(number) else None


def _marks(text: str) -> list[str]:
    return [mark for mark, style in _STYLES.items() if style.fullmatch(text)]


def _tidy(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().lower()
    return _TRUTHS.get(text, text).replace("−", "-").replace("\u2019", "'")
