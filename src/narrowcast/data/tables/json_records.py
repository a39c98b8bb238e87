"""JSON Lines, or one JSON array, as flat records."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from narrowcast.data.tables.lines import TextFile
from narrowcast.data.tables.numbers import looks_numeric
from narrowcast.data.tables.table import Row, Table
from narrowcast.errors import DataError
from narrowcast.wording import excerpt

UNNAMED = "arr_0"
_COMMENTS = ("//", "#")
_OPENS_DOCUMENT = re.compile(r"\{|\[|\[\s*\{.*[^\]]|\[\s*\{")
_NOT_SPACE = re.compile(r"\S")
_MOST_KEYS = 10_000


def read_records(text: TextFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record's place, and its values by key. Objects inside a record are flattened."""
    for place, value in _values(text):
        if isinstance(value, dict):
            yield place, _flatten(value)
        else:
            yield place, {"text" if isinstance(value, str) else UNNAMED: value}


def holds_arrays(value: Any) -> bool:
    """Whether a value is meant as a list of numbers, at any depth, going by its two ends."""
    for end in (0, -1) if isinstance(value, list) else ():
        leaf = value
        while isinstance(leaf, list) and leaf:
            leaf = leaf[end]
        if isinstance(leaf, int | float) or (isinstance(leaf, str) and looks_numeric(leaf)):
            return True
    return False


def read_json_table(text: TextFile) -> Table:
    """The keys with single values, in the order in which they first appear."""
    keys: dict[str, None] = {}
    for _, record in read_records(text):
        keys |= {key: None for key, value in record.items() if not isinstance(value, list)}
        if len(keys) > _MOST_KEYS:
            raise DataError(f"{text.name} has over {_MOST_KEYS:,} keys: give one record a line")
    if not keys:
        raise DataError(
            f'{text.name} holds no samples: give a record a line, such as {{"text": "..."}} '
            'or {"x": [1, 2]}'
        )

    def rows() -> Iterator[Row]:
        for place, record in read_records(text):
            yield place, [_cell(record.get(key)) for key in keys]

    return Table(text.name, list(keys), rows, text.notes)


def _values(text: TextFile) -> Iterator[tuple[str, Any]]:
    """Lines are streamed. Only a file that is one JSON document is read at once."""
    start = [line for _, line in islice(_content(text), 2)]
    is_spread = bool(start) and bool(_OPENS_DOCUMENT.fullmatch(start[0]))
    if is_spread or (len(start) == 1 and start[0].startswith("[")):
        yield from _document_values(text)
        return
    for at, line in _content(text):
        try:
            yield f"line {at}", json.loads(line.removesuffix(","), strict=False)
        except (ValueError, RecursionError) as error:
            raise _syntax_error(f'{text.name}, line {at} ("{excerpt(line, 30)}")', error) from None


def _content(text: TextFile) -> Iterator[tuple[int, str]]:
    lines = ((at, line.strip()) for at, line in enumerate(text.lines(), 1))
    return ((at, line) for at, line in lines if line and not line.startswith(_COMMENTS))


def _document_values(text: TextFile) -> Iterator[tuple[str, Any]]:
    """The items of an array, or records that each spread over several lines."""
    document = "".join(
        "\n" if line.lstrip().startswith(_COMMENTS) else line for line in text.lines()
    )
    values, end = [], 0
    while (start := _NOT_SPACE.search(document, end)) is not None:
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(document, start.start())
        except (ValueError, RecursionError) as error:
            place = f"{text.name}, line {getattr(error, 'lineno', 1)}"
            raise _syntax_error(place, error) from None
        values.append(value)
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    return ((f"record {number}", value) for number, value in enumerate(values, 1))


def _syntax_error(place: str, error: Exception) -> DataError:
    cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
    return DataError(f"{place} is not valid JSON ({cause}): write one whole record on each line")


def _flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    """A nested value goes by its own key, or by its whole path where that key is taken."""
    flat = {key.strip(): value for key, value in record.items() if not isinstance(value, dict)}
    for key, inner in record.items():
        if isinstance(inner, dict):
            for name, value in _flatten(inner).items():
                flat[f"{key}.{name}" if name in flat else name] = value
    return flat


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.encode(errors="replace").decode().strip()  # JSON can spell lone surrogates
    return "" if value is None else json.dumps(value)
