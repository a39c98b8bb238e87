"""Checks where results will be written, before the work that makes them."""

import os
from collections.abc import Iterable
from pathlib import Path

from narrowcast.errors import InputError


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    """Raise `InputError` unless `path` can be written without replacing one of `inputs`."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder: name the file to write")
        _check_inputs_survive(path, inputs)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): choose another name") from None
    if not folder.is_dir():
        raise InputError(f"cannot write {path}, since {folder} is a file: choose another folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}, since {folder} is read-only: choose another folder")


def _check_inputs_survive(path: Path, inputs: Iterable[Path]) -> None:
    replaced = [each for each in (path, path.with_name(f"{path.name}.data")) if each.exists()]
    if not replaced:
        return
    from narrowcast.graph.load import external_data_locations

    for given in filter(Path.exists, inputs):
        parts = external_data_locations(given) if given.suffix.lower() == ".onnx" else []
        for file in filter(Path.exists, [given, *(given.parent / part for part in parts)]):
            if any(map(file.samefile, replaced)):
                raise InputError(
                    f"writing {path} would overwrite the input {file}: choose another name"
                )
