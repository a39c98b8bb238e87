"""Parquet files, also as the Hugging Face Hub stores text and labels."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from narrowcast.data.files import File
from narrowcast.errors import DataError
from narrowcast.files import sniff
from narrowcast.wording import excerpt

_ROWS_AT_ONCE = 256


def parquet_rows(file: File) -> Iterator[tuple[str, dict[str, Any]]]:
    with _opened(file) as stored:
        batches = stored.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        for at, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            row.pop("__index_level_0__", None)  # pandas' unnamed index
            yield f"row {at}", row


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
        raise DataError(
            f"{file.name} is a Parquet file that cannot be read ({excerpt(str(error))}): "
            "download or write it again"
        ) from None
