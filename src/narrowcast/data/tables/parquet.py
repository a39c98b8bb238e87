"""Parquet files, also as the Hugging Face Hub stores text and labels. Columns keep their types."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from narrowcast.data.files import File
from narrowcast.data.summary import Caveat
from narrowcast.data.tables.table import PLACE, Table, note_lists
from narrowcast.errors import DataError
from narrowcast.errors.wording import excerpt, listed
from narrowcast.files import sniff
from narrowcast.files.limits import DEFAULT_LIMITS

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 2**27


def read_parquet_table(shards: Sequence[File], *, keeps_lists: bool = False) -> Table:
    import pyarrow as pa

    name, schema = shards[0].name, next(parquet_parts(shards), pa.table({})).schema
    if any("binary" in str(kind).partition("<")[0] for kind in schema.types):
        raise DataError(f"{name} has images or clips inside it: save them as files in a folder")
    kept = [field.name for field in schema if not pa.types.is_nested(field.type)]
    lists = [each for each in schema.names if each not in kept and keeps_lists]
    notes = note_lists(name, [each for each in schema.names if each not in kept + lists])
    classes = _class_names(shards[0])

    def with_lists(part: Any) -> Any:
        cells = [_as_json(part[each].to_pylist(), classes.get(each, [])) for each in lists]
        return pa.table([*part.select(kept).columns, *cells], kept + lists)

    table = Table(name, map(with_lists, parquet_parts(shards)), notes, lists=lists)
    for label in [column.name for column in table.columns if column.name in classes]:
        if (is_missing := table.numbers(label) == -1).all():  # the Hub's mark for no label
            table = table.only(is_missing, but=label)
            table.notes.append(Caveat(f'Column "{label}" holds only -1, and was left out.'))
        elif places := [p for p, gone in zip(table.cells(PLACE), is_missing, strict=True) if gone]:
            table = table.only(~is_missing)
            note = f"Rows labelled -1 were left out of {table.name}: {listed(places)}."
            table.notes.append(Caveat(note))
    table.columns = [c.model_copy(update={"names": classes.get(c.name)}) for c in table.columns]
    return table


def _class_names(file: File) -> dict[str, list[str]]:
    """Return what the numbers of each `ClassLabel` column, or of its lists, stand for."""
    import pyarrow.parquet

    with suppress(ValueError, LookupError, TypeError, AttributeError):
        about = json.loads(pyarrow.parquet.read_schema(file.path).metadata[b"huggingface"])
        features = about["info"]["features"].items()
        items = {k: f.get("feature", f) for k, f in features if isinstance(f, dict)}
        return {key: [*map(str, each["names"])] for key, each in items.items() if "names" in each}
    return {}


def _as_json(lists: list[Any], classes: Sequence[str]) -> list[str]:
    names = dict(enumerate(classes))
    named = ([names.get(n, n) if isinstance(n, int) else n for n in each or ()] for each in lists)
    return [json.dumps(each, default=str, ensure_ascii=False) for each in named]


def parquet_parts(shards: Sequence[File]) -> Iterator[Any]:
    """Yield Arrow tables of a few rows each, with their places, and a column for each field."""
    import pyarrow as pa
    import pyarrow.parquet

    rows, size, schema = 0, 0, None
    for file in shards:
        sniff.read_head(file.path, file.name, DataError)
        within, done = f" of {file.name}" * (len(shards) > 1), 0
        try:
            with pyarrow.parquet.ParquetFile(file.path) as stored:
                groups = map(stored.metadata.row_group, range(stored.num_row_groups))
                chunks = (group.column(at) for group in groups for at in range(group.num_columns))
                sizes = [max(each.total_uncompressed_size, 8 * each.num_values) for each in chunks]
                rows += stored.metadata.num_rows
                DEFAULT_LIMITS.check_parquet(rows, size + sum(sizes), file.name)
                # A value that repeats is stored once, so a row may be as large as its whole chunk.
                at_once = min(1 + _BYTES_AT_ONCE // max([1, *sizes]), _ROWS_AT_ONCE)
                for batch in stored.iter_batches(at_once, use_threads=False):
                    places = [f"row {done + at}{within}" for at in range(1, len(batch) + 1)]
                    part = _flatten(pa.table(batch)).add_column(0, PLACE, [places])
                    done, size = done + len(part), size + part.drop_columns(PLACE).nbytes
                    DEFAULT_LIMITS.check_parquet(rows, size, file.name)
                    schema = schema or part.schema
                    yield part.select(schema.names).cast(schema)
        except (ValueError, KeyError, OSError, OverflowError, NotImplementedError) as error:
            found = f"{file.name} is a Parquet file that cannot be read ({excerpt(str(error))})"
            raise DataError(f"{found}: download or write it again") from None


def _flatten(part: Any) -> Any:
    """A nested field goes by its own name, or by its whole path where that name is taken."""
    import pyarrow as pa

    own = set(part.column_names)
    while any(map(pa.types.is_struct, part.schema.types)):
        part = part.flatten()
    short = {n: n if n in own else n.rpartition(".")[2] for n in part.column_names}
    short |= {"answers.text": "answers"} if "answers.text" in short else {}  # as in SQuAD
    uses = Counter(short.values())
    names = [(short[n] if uses[short[n]] == 1 else n).strip() or "index" for n in part.column_names]
    return pa.table(list(map(_plain, part.columns)), names)


def _plain(column: Any) -> Any:
    """Times become text, since they are no features and Python cannot hold their nanoseconds."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = column.type
    if pa.types.is_dictionary(kind):
        return _plain(column.cast(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(column.cast(kind.storage_type))
    if pa.types.is_fixed_size_binary(kind):  # such as a UUID
        return pa.array([each and f"0x{each.hex()}" for each in column.to_pylist()], "string")
    if pa.types.is_duration(kind):
        return pc.binary_join_element_wise(column.cast("string"), kind.unit, " ")
    if pa.types.is_timestamp(kind) and kind.tz:  # the zone may be unknown here
        return column.cast(pa.timestamp(kind.unit)).cast("string")
    if pa.types.is_temporal(kind):
        return column.cast("string")
    return pa.nulls(len(column), pa.list_(pa.null())) if "[ns" in str(kind) else column
