"""Gathers the files of a model folder that a job needs, and passes over the rest."""

import mmap
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from narrowcast.files.archive import inside
from narrowcast.graph.companions import find_companions
from narrowcast.graph.config import PREPARING
from narrowcast.graph.folder import list_folder
from narrowcast.graph.selection import (
    GRAPH_FOLDER,
    Name,
    is_graph,
    is_safetensors,
    is_weights,
    select_files,
)

_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
"""This is how a graph stores the key of a tensor's file, and the length of that file's name."""


@dataclass(frozen=True)
class NeededFiles:
    files: dict[Name, Path]
    """These are the chosen graphs and their external data, or a checkpoint; and the companions."""
    left_out: list[Name]
    """These travel as empty files, so that the job makes the same choice and reports it."""
    strays: list[Name]
    """These are no part of the model, and not even their names are sent."""


def gather_folder(
    names: Collection[Name], fetch: Callable[[Name], Path], shown: str
) -> NeededFiles:
    """Call `fetch` for each file that is needed. The job will name any data that is missing."""
    from narrowcast.graph.load import external_data_locations

    selection = select_files(names, fetch, shown)
    files = {graph: fetch(graph) for graph in selection.graphs}
    data = [g.parent / part for g, file in files.items() for part in external_data_locations(file)]
    others = {*data, *selection.checkpoint, *selection.companions}
    files |= {name: fetch(name) for name in others if name in names}
    return NeededFiles(
        files,
        left_out=[name for name in selection.left_out if name not in files],
        strays=[name for name in selection.strays if name not in files],
    )


def read_folder(path: Path) -> NeededFiles:
    listed = list_folder(path)
    return gather_folder(listed, listed.__getitem__, path.resolve().name)


def find_strays(files: Mapping[Name, Path]) -> list[Name]:
    """Return the files that belong to no model among them. This parses no graph."""
    graphs = list(filter(is_graph, files))
    if not (anchors := graphs or list(filter(is_safetensors, files))):
        return []
    needed = {graph.parent / name for graph in graphs for name in _locations(files[graph])}
    needed.update(graphs, (name for name in files if graphs and name.name in PREPARING))
    home = min(anchors, key=lambda name: len(name.parts)).parent
    is_read = is_weights if graphs else is_safetensors  # a trainer's state is no part of a model
    for top in {home, home.parent}:
        within = {n.relative_to(top): file for n, file in files.items() if top in n.parents}
        needed |= {top / name for name in find_companions(within, GRAPH_FOLDER, within.__getitem__)}
        needed |= {name for name in files if name.parent == top and is_read(name)}
    return sorted(set(files) - needed)


def _locations(graph: Path) -> set[Name]:
    if not graph.stat().st_size:
        return set()
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [(found.end(), _varint(found[1])) for found in _LOCATION.finditer(content)]
        names = {content[start : start + length] for start, length in spans}
    return set(filter(None, (inside(name.decode(errors="replace")) for name in names)))


def _varint(stored: bytes) -> int:
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(stored))
