"""Marks a folder as a result, so that a later one replaces only what Narrowcast wrote."""

import json
from pathlib import Path

from narrowcast.files.archive import walk
from narrowcast.files.hashing import hash_file
from narrowcast.graph.selection import Name

MARKER = Name(".narrowcast-result")
"""It holds the SHA-256 of each file. It is hidden, so loaders and later jobs pass over it."""


def mark(folder: Path) -> None:
    digests = {str(name): hash_file(folder / name) for name in walk(folder)}
    (folder / MARKER).write_text(json.dumps(digests, indent=2) + "\n")


def marked_files(folder: Path) -> set[Name] | None:
    """Return the files that are still as Narrowcast wrote them, or None if it is no result."""
    try:
        digests = dict(json.loads((folder / MARKER).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    listed = (name for name in walk(folder) if str(name) in digests and (folder / name).is_file())
    return {name for name in listed if hash_file(folder / name) == digests[str(name)]}


def outside_results(folder: Path) -> list[Path]:
    """Return a folder's files, without those of the results that were saved inside it."""
    names = walk(folder)
    subfolders = {parent for name in names for parent in name.parents[:-1]}
    results = {each for each in subfolders if (folder / each / MARKER).exists()}
    return [folder / name for name in names if results.isdisjoint(name.parents)]
