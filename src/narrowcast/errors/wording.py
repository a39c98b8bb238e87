"""Small pieces of messages."""

import difflib
import re
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, Context

MOST_LISTED = 8
EMULATED = "emulated, latency not measured"
SOFTWARE = "software adapter, latency not measured"


def quoted(names: Iterable[object]) -> str:
    """`"a", "b" and 3 more`."""
    return listed([f'"{name}"' for name in names])


def aside(names: Iterable[object]) -> str:
    """Name some of the user's samples or files, in a form that `without_asides` can take out."""
    return f" (“{listed([*map(str, names)]).replace('”', '')}”)"


def without_asides(text: str) -> str:
    return re.sub(r" \(“[^”]*”\)", "", text)


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - MOST_LISTED} more" if len(items) > MOST_LISTED else ""
    return (", ".join(items[:MOST_LISTED]) or "nothing") + more


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question to append to a message, or nothing if no name is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    near = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f' (did you mean "{by_folded[near[0]]}"?)' if near else ""


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def excerpt(text: str, width: int = 60) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def bytes_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def rounded_up(number: float) -> float:
    """Round up to two digits."""
    return float(Context(2, ROUND_CEILING).create_decimal(number))


def share_text(share: float) -> str:
    return "over 1,000%" if share > 10 else f"{share:.{0 if share >= 0.1 else 1}%}"
