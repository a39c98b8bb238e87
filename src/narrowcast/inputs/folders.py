"""Gathers the files of a model folder that a job needs, and passes over the rest."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from narrowcast.graph.folder import list_folder
from narrowcast.graph.selection import Name, select_files


@dataclass(frozen=True)
class NeededFiles:
    files: dict[Name, Path]
    """These are the chosen graphs, their external data and the companions."""
    left_out: list[Name]
    """These travel as empty files, so that the job makes the same choice and reports it."""


def gather_folder(
    names: Collection[Name], fetch: Callable[[Name], Path], shown: str
) -> NeededFiles:
    """Call `fetch` for each file that is needed. The job will name any data that is missing."""
    from narrowcast.graph.load import external_data_locations

    selection = select_files(names, fetch, shown)
    files = {graph: fetch(graph) for graph in selection.graphs}
    data = [g.parent / part for g, file in files.items() for part in external_data_locations(file)]
    files |= {name: fetch(name) for name in {*data, *selection.companions} if name in names}
    return NeededFiles(files, [name for name in selection.left_out if name not in files])


def read_folder(path: Path) -> NeededFiles:
    listed = list_folder(path)
    return gather_folder(listed, listed.__getitem__, path.resolve().name)
