"""A report's ops as CSV."""

import csv
import io
from collections.abc import Iterable

from narrowcast.report import OpResult

_COLUMNS = (
    "name",
    "op_type",
    "precision",
    "recipe",
    "error_share",
    "time_saved_ms",
    "bytes_saved",
    "reason",
)


def ops_as_csv(ops: Iterable[OpResult]) -> str:
    table = io.StringIO()
    table.write("\ufeff")  # without it, Excel does not read UTF-8
    # Quoting all text keeps it whole where a spreadsheet splits at semicolons.
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    writer.writerows([_inert(getattr(op, column)) for column in _COLUMNS] for op in ops)
    return table.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run a node's name as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
