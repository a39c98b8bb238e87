"""JSON Lines, one JSON array, or Parquet, as flat records."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from narrowcast.data.files import File
from narrowcast.data.tables.lines import note_encoding, read_lines
from narrowcast.data.tables.parquet import parquet_parts, read_parquet_table
from narrowcast.data.tables.table import PLACE, Table, note_lists, text_table
from narrowcast.errors import DataError
from narrowcast.errors.wording import excerpt

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_COMMENT = re.compile(r"^[ \t]*(//|#|```).*")
_VALUE = re.compile(r"(?!,[ \t]*$)[^\s\ufeff\x1a]", re.MULTILINE)
ONE_A_LINE = 'give a record a line, such as {"text": "..."}; in pandas, with orient="records"'
_MOST_KEYS, _DECODER = 10_000, json.JSONDecoder(strict=False)


def read_records(shards: Sequence[File]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record's place, and its values by key. Objects inside a record are flattened."""
    if shards[0].suffix == ".parquet":
        rows = (row for part in parquet_parts(shards) for row in part.to_pylist())
        yield from ((row.pop(PLACE), row) for row in rows)
        return
    values = _values(shards[0])
    start = list(islice(values, 2))
    if len(start) == 1 and isinstance(array := start[0][1], list):
        start = [(f"record {number}", item) for number, item in enumerate(array, 1)]
    for place, value in chain(start, values):
        key = "text" if isinstance(value, str) else "arr_0"
        yield place, _flatten(value if isinstance(value, dict) else {key: value})


def read_record_table(shards: Sequence[File], *, keeps_lists: bool = False) -> Table:
    """The columns are the keys, in the order in which they first appear."""
    if shards[0].suffix == ".parquet":
        return read_parquet_table(shards, keeps_lists=keeps_lists)
    name, has_lists = shards[0].name, dict[str, bool]()
    for _, record in read_records(shards):
        has_lists |= {k: has_lists.get(k) or isinstance(v, list) for k, v in record.items()}
        if len(has_lists) > _MOST_KEYS:
            raise DataError(f"{name} has over {_MOST_KEYS:,} keys: {ONE_A_LINE}")
    lists = [key for key in has_lists if has_lists[key]]
    if not (header := [key for key in has_lists if keeps_lists or key not in lists]):
        raise DataError(f"{name} holds no samples: {ONE_A_LINE}")
    rows = ((at, [_cell(each.get(key)) for key in header]) for at, each in read_records(shards))
    notes = note_encoding(shards[0]) + note_lists(name, [] if keeps_lists else lists)
    return text_table(name, header, rows, notes, lists if keeps_lists else ())


def _values(file: File) -> Iterator[tuple[str, Any]]:
    """Lines are read one by one, until a value goes on past its line."""
    lines = (_COMMENT.sub("", line) for line in read_lines(file))
    for line, document in enumerate(lines, 1):
        start = end = 0
        while found := _VALUE.search(document, end):
            line += document.count("\n", start, start := found.start())
            try:
                value, end = _DECODER.raw_decode(document, start)
            except (ValueError, RecursionError) as error:
                if rest := "".join(lines):
                    document += rest
                    continue
                below = document.count("\n", start, getattr(error, "pos", start))
                cause = getattr(error, "msg", "it is too deep, or a number too long")
                raise DataError(
                    f'{file.name}, line {line} ("{excerpt(document[start : start + 40], 30)}") is '
                    f"not valid JSON ({cause}, on line {line + below}): {ONE_A_LINE}"
                ) from None
            yield f"line {line}", value


def _flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    """A nested value goes by its own key, or by its whole path where that key is taken."""
    flat = {key.strip(): value for key, value in record.items() if not isinstance(value, dict)}
    for key, inner in record.items():
        if key in ("answer", "answers") and isinstance(inner, dict) and "text" in inner:
            flat[key] = inner["text"]  # as in SQuAD
        elif isinstance(inner, dict):
            for name, value in _flatten(inner).items():
                flat[f"{key}.{name}" if name in flat else name] = value
    return flat


def _cell(value: Any) -> str:
    is_json = isinstance(value, bool | list)
    text = json.dumps(value, default=str, ensure_ascii=False) if is_json else str(value)
    # JSON can spell lone surrogates.
    return "" if value is None else text.encode(errors="replace").decode().strip()
