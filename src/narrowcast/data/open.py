"""Opens a user's data for one model."""

from pathlib import Path

from narrowcast.data.dataset import Dataset
from narrowcast.data.files import list_files
from narrowcast.data.fit import check_sample_count, fit_dataset
from narrowcast.data.formats import read_format
from narrowcast.data.formats.base import Format
from narrowcast.data.generated import GeneratedDataset
from narrowcast.files.archive import walk
from narrowcast.files.hashing import hash_file, hash_files
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec


def read_source(path: Path, work_dir: Path) -> Format:
    """A file, folder or zip. The result reads from `path` and `work_dir` while it is in use."""
    return read_format(list_files(path, path.name, work_dir, DEFAULT_LIMITS))


def open_dataset(
    source: Format | None, model: ModelInfo, spec: Spec, *, needs_labels: bool = False
) -> Dataset:
    """The source's samples; generated ones for None."""
    if source is None:
        return GeneratedDataset(model, spec)
    fit_dataset(source.info, model, spec, needs_labels=needs_labels)
    dataset = source.open(model, spec)
    check_sample_count(len(dataset))
    return dataset


def fingerprint(path: Path) -> str:
    """SHA-256 of a file, or of the names and contents of a folder's files."""
    if path.is_dir():
        return hash_files({str(member): path / member for member in walk(path)})
    return hash_file(path)
