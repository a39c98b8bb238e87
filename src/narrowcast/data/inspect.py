"""Validates and describes a dataset before any model is known."""

import tempfile
from pathlib import Path

from narrowcast.data.files import list_files
from narrowcast.data.formats import read_format
from narrowcast.data.spans import measure_spans
from narrowcast.data.summary import DatasetInfo
from narrowcast.files.limits import DEFAULT_LIMITS, Limits


def inspect_dataset(
    path: Path, *, filename: str | None = None, limits: Limits = DEFAULT_LIMITS
) -> DatasetInfo:
    """Describe a file, folder or zip. `filename` is only what errors call it."""
    with tempfile.TemporaryDirectory(prefix="narrowcast-", ignore_cleanup_errors=True) as scratch:
        source = read_format(list_files(path, filename or path.name, Path(scratch), limits))
        spans = source.info.spans or measure_spans(source.feeds())
        return source.info.model_copy(update={"spans": spans})
