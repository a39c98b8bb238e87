"""Plain tables for the terminal."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """A name from a user must not move the cursor or change colours."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Cells are never wrapped or cut, so ids can be copied and lines can be piped."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    lines = [list(headings), *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
