"""Checks where results will be written, before the work that makes them."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowcast.errors import InputError
from narrowcast.errors.wording import quoted
from narrowcast.files.archive import walk
from narrowcast.graph.companions import has_usual_name
from narrowcast.graph.selection import GRAPH_FOLDER, ROOT, Name, is_graph, is_weights
from narrowcast.inputs.marker import marked_files

_ANY_WRITER = 0o222


def names_a_file(destination: Path) -> bool:
    """A model folder goes to such a destination as one zip, or as its graphs alone."""
    return destination.suffix.lower() in (".onnx", ".zip")


def check_destination(
    path: Path,
    inputs: Collection[Path],
    folder: Collection[Name] | None = None,
    *,
    force: bool = False,
) -> None:
    """Raise `InputError` unless a model can be written to `path` with no loss to the user.

    `folder` names the files of a model folder that will be written there.
    """
    with _explained(path):
        if folder is None or names_a_file(path):
            _check_file(path, [Path(f"{path}.data")], inputs)
            return
        _check_inputs_survive(path, [path / name for name in folder], inputs)
        _check_writable(path, [path.absolute(), *path.absolute().parents])
        superseded = superseded_files(path, folder, force=force)
        _check_inputs_survive(path, [path / name for name in superseded], inputs)


def check_suits_layout(path: Path, layout: str) -> None:
    if layout != "hub" and path.suffix.lower() == ".onnx":
        raise InputError(f'layout "{layout}" is a folder, but {path} names a file: name a folder')


def check_document(path: Path, inputs: Collection[Path]) -> None:
    """Check the place of a report or a plan, which is written into any file that is there."""
    with _explained(path):
        _check_file(path, [], inputs)
        if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & _ANY_WRITER):
            raise InputError(f"cannot write {path}, since it is read-only: choose another name")


def superseded_files(path: Path, folder: Collection[Name], *, force: bool) -> set[Name]:
    """Return the files in `path` that go when a result with the files `folder` is written there.

    They are those of the earlier result. Only `force` lets files go that Narrowcast did not write.
    """
    held, marked = set(walk(path)), marked_files(path)
    for name in folder:
        if (path / name).is_dir() or not held.isdisjoint(name.parents):
            raise InputError(f"a file or folder in {path} is in the way of {name}: move it away")
    in_the_way = held.intersection(folder)
    if force:
        return in_the_way | (_model_files(path, held) if marked is None else marked)
    if marked is None and held:
        raise InputError(
            f"{path} holds {quoted(sorted(held))}, and is not marked as a result of Narrowcast's: "
            "choose another folder, or replace it with --force"
        )
    if changed := in_the_way - (marked or set()):
        raise InputError(
            f"{path} holds {quoted(sorted(changed))}, changed or added since Narrowcast wrote "
            "there: choose another folder, or replace it with --force"
        )
    return marked or set()


def with_data(model: Path) -> list[Path]:
    """Return a model's file, and then those of its external data files that exist."""
    from narrowcast.graph.load import external_data_locations

    parts = external_data_locations(model) if is_graph(model) else []
    return [model, *filter(Path.exists, (model.parent / part for part in parts))]


def _model_files(path: Path, held: set[Name]) -> set[Name]:
    """Return the files of whatever model a folder holds, which a loader would mix with ours."""
    near = [name for name in held if name.parent in (ROOT, GRAPH_FOLDER)]
    files = {file for name in near if is_weights(name) for file in with_data(path / name)}
    return {name for name in held if path / name in files or has_usual_name(name, GRAPH_FOLDER)}


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): choose another name") from None


def _check_file(path: Path, beside: list[Path], inputs: Iterable[Path]) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder: name the file to write")
    _check_inputs_survive(path, beside, inputs)
    _check_writable(path, path.absolute().parents)


def _check_writable(path: Path, folders: Iterable[Path]) -> None:
    folder = next(folder for folder in folders if folder.exists())
    if not folder.is_dir():
        raise InputError(f"cannot write {path}, since {folder} is a file: choose another folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}, since {folder} is read-only: choose another folder")


def _check_inputs_survive(path: Path, written: list[Path], inputs: Iterable[Path]) -> None:
    replaced = {_identity(file) for file in [path, *written] if file.exists()}
    for file in filter(Path.exists, inputs) if replaced else ():
        if _identity(file) in replaced:
            raise InputError(
                f"writing {path} would overwrite the input {file}: choose another name"
            )


def _identity(file: Path) -> tuple[int, int]:
    """This is the same through every link to a file, and in every spelling of its name."""
    status = file.stat()
    return status.st_dev, status.st_ino
