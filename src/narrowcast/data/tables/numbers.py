"""Reads numbers as spreadsheets write them, and refuses to guess."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

Mark = Literal[".", ",", None]
"""A file's decimal mark; None where no number in it settles that."""

_TRUTHS = {"true": 1.0, "false": 0.0}
_NUMBER_LIKE = re.compile(r"[-+]?[.,]?[0-9][0-9.,' ]*(e[-+]?[0-9]+)?")


def _pattern(mark: str, groups: str) -> re.Pattern[str]:
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}([{groups}][0-9]{{3}})+"
    return re.compile(rf"[-+]?({whole})([{mark}][0-9]*)?(e[-+]?[0-9]+)?")


_STYLES = {".": _pattern(".", ",' "), ",": _pattern(",", ".' ")}


def looks_numeric(cell: str) -> bool:
    """Whether a cell is a number under some decimal mark."""
    text = _tidy(cell)
    return text in _TRUTHS or (bool(_NUMBER_LIKE.fullmatch(text)) and bool(_marks(text)))


def find_decimal_mark(cells: Iterable[str]) -> Mark:
    """A point wins where a file has both, which makes each decimal comma a fault."""
    texts = (text for text in map(_tidy, cells) if _NUMBER_LIKE.fullmatch(text))
    settled = {marks[0] for marks in map(_marks, texts) if len(marks) == 1}
    return "." if "." in settled else "," if settled else None


def parse_number(cell: str, mark: Mark) -> float | None:
    """A finite number, or None."""
    if mark != "," and "_" not in cell:
        try:
            number = float(cell)
            return number if math.isfinite(number) else None
        except ValueError:
            pass
    text = _tidy(cell)
    if text in _TRUTHS:
        return _TRUTHS[text]
    if not _NUMBER_LIKE.fullmatch(text) or (mark or ".") not in _marks(text):
        return None
    if mark is None and "," in text:  # 1,234 may be a thousand times 1.234
        return None
    digits = re.sub("[.' ]" if mark == "," else "[,' ]", "", text)
    number = float(digits.replace(",", "."))
    return number if math.isfinite(number) else None


def _marks(text: str) -> list[str]:
    return [mark for mark, style in _STYLES.items() if style.fullmatch(text)]


def _tidy(cell: str) -> str:
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell)
    return text.strip().lower().replace("−", "-").replace("\u2019", "'")
