"""Reads the classes of files from the folders that they are sorted into."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from narrowcast.data.files import File
from narrowcast.data.summary import Caveat
from narrowcast.errors.wording import aside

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
        return Sorted(list(files), {}, _unread_classes(files, depth))
    notes = []
    if deeper := [file.name for file in classes if len(file.folders) > depth]:
        notes.append(f"Files in subfolders got the class of the folder above{aside(deeper)}.")
    if strays:
        notes.append(Caveat(f"Files outside the class folders were left out{aside(strays)}."))
    return Sorted(list(classes), classes, notes)


def _unread_classes(files: Sequence[File], depth: int) -> list[str]:
    """Say why folders that look like classes, at whatever level, gave no labels."""
    levels = zip_longest(*(reversed(file.folders) for file in files))
    if not any(_are_classes([*filter(None, names)]) for names in levels):
        return []
    odd = [file.name for file in files if len(file.folders) != depth]
    cause = "some files lie at another depth" if odd else "the files lie in further folders"
    names = aside(odd or [files[0].name])
    return [Caveat(f"The folders were not read as classes, since {cause}{names}.")]


def _are_classes(names: Sequence[str]) -> bool:
    distinct = set(map(str.casefold, names))
    return len(distinct) > 1 and not distinct <= _NOT_CLASSES
