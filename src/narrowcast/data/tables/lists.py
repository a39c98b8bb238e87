"""Reads a cell that holds a list, as JSON has it or as Python and NumPy print it."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")


def read_list(cell: str) -> str | list[Any]:
    """Return the cell itself unless it is in square brackets, or raise `ValueError`."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    with suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    try:
        if cell.startswith("[{"):
            return list(ast.literal_eval(cell))
        items = _ITEM.findall(cell[1:-1])  # NumPy prints no commas
        return [ast.literal_eval(item) if item[0] in "'\"" else item for item in items]
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise ValueError("a list is neither JSON nor Python's") from None
