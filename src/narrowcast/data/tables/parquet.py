"""Parquet files, also as the Hugging Face Hub stores text and labels."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from narrowcast.data.files import File
from narrowcast.errors import DataError
from narrowcast.files import sniff
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.wording import excerpt

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 256, 2**27


def parquet_rows(shards: Sequence[File]) -> Iterator[tuple[str, dict[str, Any]]]:
    rows = size = 0
    for file in shards:
        places = (f"row {at}" + f" of {file.name}" * (len(shards) > 1) for at in count(1))
        with _opened(file) as stored:
            groups = map(stored.metadata.row_group, range(stored.num_row_groups))
            chunks = (group.column(at) for group in groups for at in range(group.num_columns))
            sizes = [max(each.total_uncompressed_size, 8 * each.num_values) for each in chunks]
            rows += stored.metadata.num_rows
            DEFAULT_LIMITS.check_parquet(rows, size + sum(sizes), file.name)
            # A value that repeats is stored once, so each row may be as large as its whole chunk.
            at_once = min(1 + _BYTES_AT_ONCE // max([1, *sizes]), _ROWS_AT_ONCE)
            for batch in stored.iter_batches(at_once, use_threads=False):
                DEFAULT_LIMITS.check_parquet(rows, size := size + batch.nbytes, file.name)
                yield from ((next(places), row) for row in batch.to_pylist())


def stored_classes(file: File) -> dict[str, list[str]]:
    """Return the names behind the numbers of each column that the Hub calls a `ClassLabel`."""
    with _opened(file) as stored, suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(stored.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return {key: [*map(str, f["names"])] for key, f in features.items() if "names" in f}
    return {}


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    import pyarrow.parquet

    sniff.read_head(file.path, file.name, DataError)
    try:
        with pyarrow.parquet.ParquetFile(file.path) as stored:
            yield stored
    except (ValueError, OSError, OverflowError, NotImplementedError) as error:
        found = f"{file.name} is a Parquet file that cannot be read ({excerpt(str(error))})"
        raise DataError(f"{found}: download or write it again") from None
