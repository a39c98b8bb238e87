"""JSON Lines, one JSON array, or Parquet, as flat records."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from narrowcast.data.files import File
from narrowcast.data.tables.lines import TextFile
from narrowcast.data.tables.parquet import parquet_rows, stored_classes
from narrowcast.data.tables.table import Table
from narrowcast.errors import DataError
from narrowcast.wording import excerpt, listed, quoted

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_COMMENT = re.compile(r"^[ \t]*(//|#).*", re.MULTILINE)
_VALUE = re.compile(r"(?!,[ \t]*$)\S", re.MULTILINE)
_MOST_KEYS = 10_000


def read_records(shards: Sequence[File]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record's place, and its values by key. Objects inside a record are flattened."""
    for file in shards:
        values = parquet_rows(file) if file.suffix == ".parquet" else _values(TextFile(file))
        for place, value in values:
            if not isinstance(value, dict):
                value = {"text" if isinstance(value, str) else "arr_0": value}
            yield f"{place} of {file.name}" if len(shards) > 1 else place, _flatten(value)


def read_record_table(shards: Sequence[File]) -> Table:
    """The columns are the keys with single values, in the order in which they first appear."""
    name, is_parquet = shards[0].name, shards[0].suffix == ".parquet"
    classes = stored_classes(shards[0]) if is_parquet else {}
    keys: dict[str, bool] = {}
    unlabelled, count = {}, 0
    for count, (place, record) in enumerate(read_records(shards), 1):
        keys |= {k: keys.get(k) or not isinstance(v, list) for k, v in record.items()}
        if len(keys) > _MOST_KEYS:
            raise DataError(f"{name} has over {_MOST_KEYS:,} keys: give one record a line")
        if any(isinstance(value, bytes) for value in record.values()):
            raise DataError(f"{name} has images or clips inside it: save them as files in a folder")
        if any(record.get(key) == -1 for key in classes):  # the Hub's mark for no label
            unlabelled[count] = place
    notes = [] if is_parquet else TextFile(shards[0]).notes
    if len(unlabelled) == count:
        keys, unlabelled = keys | dict.fromkeys(classes, False), {}
    if not (header := [key for key in keys if keys[key]]):
        example = '{"text": "..."} or {"x": [1, 2]}'
        raise DataError(f"{name} holds no samples: give a record a line, such as {example}")
    if others := [key for key in keys if not keys[key]]:
        notes.append(f"Columns of {name} with lists, or only -1, were left out: {quoted(others)}.")
    if unlabelled:
        notes.append(f"Rows labelled -1 were left out of {name}: {listed([*unlabelled.values()])}.")
    records = (each for at, each in enumerate(read_records(shards), 1) if at not in unlabelled)
    rows = ((place, [_cell(record.get(key)) for key in header]) for place, record in records)
    table = Table(name, header, rows, notes)
    table.columns = [c.model_copy(update={"names": classes.get(c.name)}) for c in table.columns]
    return table


def _values(text: TextFile) -> Iterator[tuple[str, Any]]:
    """Yield the values that follow one another, on one line each or several; or an array's."""
    document, line, start, end = _COMMENT.sub("", text.text), 1, 0, 0
    while found := _VALUE.search(document, end):
        line += document.count("\n", start, start := found.start())
        is_first = not end
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(document, start)
        except (ValueError, RecursionError) as error:
            cause = error if hasattr(error, "lineno") else "it is too deep, or a number too long"
            raise DataError(
                f'{text.name}, line {line} ("{excerpt(document[start : start + 40], 30)}") is not '
                f"valid JSON ({cause}): write one whole record on each line"
            ) from None
        if is_first and isinstance(value, list) and not _VALUE.search(document, end):
            yield from ((f"record {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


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
    return "" if value is None else json.dumps(value, default=str).strip('"')
