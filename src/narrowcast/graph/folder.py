"""Find a model folder on disk or in a zip, and describe what a result must reproduce of it."""

from dataclasses import dataclass
from pathlib import Path

from narrowcast.errors import ModelError
from narrowcast.files.archive import inside, is_clutter, open_zip, walk
from narrowcast.files.limits import Limits
from narrowcast.graph.companions import is_module
from narrowcast.graph.config import CONFIG
from narrowcast.graph.selection import GRAPH_FOLDER, ROOT, Name, folder_in_zip, with_root_configs

ZIP_COMMENT = b"a model folder"
"""This marks a zip that Narrowcast made of a folder, which need not hold a config."""


@dataclass(frozen=True)
class ModelFolder:
    graphs: dict[str, Name]
    """This maps each member to its place in the folder."""
    data: dict[str, list[str]]
    """These are each member's external data files, relative to the member."""
    companions: dict[Name, Path]
    copies: dict[str, Name]
    """Some loader looks for these members under a second name."""

    def data_name(self, member: str) -> str | None:
        """Return the file for a tuned member's weights, or None if the graph held them itself."""
        own = self.data[member]
        users = sum(own[0] in each for each in self.data.values()) if own else 0
        if len(own) == 1 and users == 1 and Name(own[0]).name == own[0]:
            return own[0]
        return f"{member}_data" if own else None


def list_folder(path: Path) -> dict[Name, Path]:
    """Return a folder's files. A repository's `onnx` folder comes with the configs above it."""
    path = path.resolve()
    if path.name != GRAPH_FOLDER.name or not (path.parent / CONFIG).is_file():
        return {name: path / name for name in walk(path)}
    above = [Name(file.name) for file in path.parent.iterdir() if file.is_file()]
    folders = [each for each in path.parent.iterdir() if each == path or is_module(each.name)]
    names = [n for n in above if not is_clutter(n)] + [f.name / n for f in folders for n in walk(f)]
    return {own: path.parent / name for own, name in with_root_configs(names, GRAPH_FOLDER).items()}


def zipped_folder(path: Path, name: str, limits: Limits) -> Name | None:
    """Return the folder in a zip that is a model folder, if there is one."""
    with open_zip(path, name, limits, ModelError) as archive:
        if archive.comment == ZIP_COMMENT:
            return ROOT
        files = (inside(each) for each in archive.namelist() if not each.endswith(("/", "\\")))
        return folder_in_zip([file for file in files if file and not is_clutter(file)])
