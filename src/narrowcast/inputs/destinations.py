"""Checks where results will be written, before the work that makes them."""

import filecmp
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from narrowcast.errors import InputError
from narrowcast.graph.config import CONFIG, GENAI_CONFIG
from narrowcast.graph.selection import Name, is_graph


def names_a_file(destination: Path) -> bool:
    """A model folder goes to such a destination as one zip, or as its graphs alone."""
    return destination.suffix.lower() in (".onnx", ".zip")


def check_destination(
    path: Path, inputs: Iterable[Path], folder: Mapping[Name, Path] | None = None
) -> None:
    """Raise `InputError` unless `path` can be written without replacing one of `inputs`.

    `folder` holds the files of a model folder that will be written there.
    """
    # A folder's inputs list its data already, which spares parsing its graphs again.
    files = inputs if folder else (part for given in inputs for part in with_data(given))
    with _explained(path):
        if folder is not None and not names_a_file(path):
            _check_inputs_survive(path, [path / name for name in folder], files)
            superseded_files(path, folder)
            _check_writable(path, [path.absolute(), *path.absolute().parents])
        elif path.is_dir():
            raise InputError(f"{path} is a folder: name the file to write")
        else:
            _check_inputs_survive(path, [path, path.with_name(f"{path.name}.data")], files)
            _check_writable(path, path.absolute().parents)


def superseded_files(path: Path, folder: Mapping[Name, Path]) -> list[Path]:
    """Return the graphs and data of an earlier result in `path`, which `folder` will replace.

    An earlier result has the same graphs' names and the same configs. Other files in `path` are
    left alone, and `InputError` is raised if one of them is in the way.
    """
    graphs = [path / name for name in folder if is_graph(name)]
    changed = [name for name, file in folder.items() if _differs(path / name, file)]
    configs = [name for name in folder if name.name in (CONFIG, GENAI_CONFIG)]
    has_configs = all((path / name).is_file() and name not in changed for name in configs)
    earlier = []
    if has_configs and any(map(Path.is_file, graphs)):
        earlier = [file for graph in filter(Path.is_file, graphs) for file in with_data(graph)]
        changed = [name for name in changed if (path / name).is_dir()]
    ours = {*earlier, *(path / name for name in folder)}
    others = [file for graph in graphs for file in graph.parent.glob("[!.]*.onnx*")]
    for file in [*(path / name for name in changed), *sorted(set(others) - ours)]:
        raise InputError(
            f"{path} holds {file.relative_to(path)}, which is not from an earlier result for this "
            "model: move it away, or choose another folder"
        )
    return earlier


def with_data(model: Path) -> list[Path]:
    """Return a model's file, and then those of its external data files that exist."""
    from narrowcast.graph.load import external_data_locations

    parts = external_data_locations(model) if is_graph(model) else []
    return [model, *filter(Path.exists, (model.parent / part for part in parts))]


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): choose another name") from None


def _differs(existing: Path, new: Path) -> bool:
    return existing.exists() and not filecmp.cmp(existing, new, shallow=False)


def _check_writable(path: Path, folders: Iterable[Path]) -> None:
    folder = next(folder for folder in folders if folder.exists())
    if not folder.is_dir():
        raise InputError(f"cannot write {path}, since {folder} is a file: choose another folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}, since {folder} is read-only: choose another folder")


def _check_inputs_survive(path: Path, written: list[Path], inputs: Iterable[Path]) -> None:
    replaced = list(filter(Path.exists, [path, *written]))
    for file in filter(Path.exists, inputs) if replaced else ():
        if any(map(file.samefile, replaced)):
            raise InputError(
                f"writing {path} would overwrite the input {file}: choose another name"
            )
