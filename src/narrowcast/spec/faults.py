"""Say on one line what is wrong with options or settings."""

from collections.abc import Sequence

from pydantic import ValidationError

from narrowcast.errors.wording import MOST_LISTED

_LONGEST_FAULT = 400


def describe_faults(error: ValidationError) -> str:
    """Pydantic's findings on one line, without its links."""
    faults = []
    for fault in error.errors():
        where = ".".join(map(str, fault["loc"]))
        what = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            what = "there is no such option"
        elif isinstance(fault["input"], str | int | float):
            what += f", but it is {fault['input']!r}"
        faults.append(f"{where}: {what}" if where else what)
    return join_faults(faults)


def join_faults(faults: Sequence[str]) -> str:
    """Put the first few faults on one line, each cut short, since it may quote its input."""
    more = [f"and {len(faults) - MOST_LISTED:,} more"] if len(faults) > MOST_LISTED else []
    return "; ".join([*(fault[:_LONGEST_FAULT] for fault in faults[:MOST_LISTED]), *more])
