"""Opens a user's data for one model."""

from pathlib import Path

from narrowcast.data.dataset import Dataset
from narrowcast.data.files import list_files, walk
from narrowcast.data.fit import check_sample_count, fit_dataset
from narrowcast.data.formats import read_format
from narrowcast.data.generated import GeneratedDataset
from narrowcast.files.hashing import hash_file, hash_files
from narrowcast.files.limits import DEFAULT_LIMITS, Limits
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec


def open_dataset(
    path: Path | None,
    model: ModelInfo,
    spec: Spec,
    work_dir: Path,
    *,
    needs_labels: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> Dataset:
    """Samples from a file, folder or zip; generated ones for None.

    The dataset reads from `path` and `work_dir` for as long as it is in use.
    """
    if path is None:
        return GeneratedDataset(model, spec)
    source = read_format(list_files(path, path.name, work_dir, limits))
    fit_dataset(source.info, model, spec, needs_labels=needs_labels)
    dataset = source.open(model, spec)
    check_sample_count(len(dataset))
    return dataset


def fingerprint(path: Path) -> str:
    """SHA-256 of a file, or of the names and contents of a folder's files."""
    if path.is_dir():
        return hash_files({str(member): path / member for member in walk(path)})
    return hash_file(path)
