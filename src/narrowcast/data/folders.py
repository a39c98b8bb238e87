"""Reads the classes of files from the folders that they are sorted into."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.data.files import File
from narrowcast.wording import quoted

_NOT_CLASSES = {"train", "training", "val", "valid", "validation", "dev", "test", "images", "data"}
_MOST_STRAYS = 0.1


class Sorted(NamedTuple):
    samples: list[File]
    classes: dict[File, str]
    """It is empty if the folders are no classes."""
    notes: list[str]


def sort_by_folder(files: Sequence[File]) -> Sorted:
    """The classes are the folders at the usual depth. A few files outside them are no samples."""
    depths = Counter(len(file.folders) for file in files)
    depth = max(depths, key=lambda depth: (depths[depth], depth))
    folders = {file.folders for file in files if len(file.folders) == depth}
    classes = {f: f.folders[depth - 1] for f in files if depth and f.folders[:depth] in folders}
    strays = [file.name for file in files if file not in classes]
    if not _are_classes(list(classes.values())) or len(strays) > max(1, _MOST_STRAYS * len(files)):
        odd = quoted(file.name for file in files if len(file.folders) != depth)
        note = (
            f"The folders were not read as classes, since some files lie at another depth: {odd}."
        )
        could_be = len(depths) > 1 and _are_classes([f.folders[-1] for f in files if f.folders])
        return Sorted(list(files), {}, [note] if could_be else [])
    notes = []
    if deeper := [file.name for file in classes if len(file.folders) > depth]:
        notes.append(f"Files in subfolders got the class of the folder above: {quoted(deeper)}.")
    if strays:
        notes.append(f"Files outside the class folders were left out: {quoted(strays)}.")
    return Sorted(list(classes), classes, notes)


def _are_classes(names: Sequence[str]) -> bool:
    distinct = set(map(str.casefold, names))
    return len(distinct) > 1 and not distinct <= _NOT_CLASSES
