"""Plain tables for the terminal."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def printable(text: str) -> str:
    """A name from a user must not move the cursor or change colours."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def list_written(files: Iterable[Path], destination: Path) -> str:
    """A model folder is named once, in place of its files."""
    names = (f"{destination}{os.sep}" if destination in f.parents else str(f) for f in files)
    return printable(", ".join(dict.fromkeys(names)))


def print_table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Cells are never wrapped or cut, so ids can be copied and lines can be piped."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    lines = [list(headings), *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
