"""Puts a job's result where its user wants it, under names that replace no original."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from narrowcast.errors import InputError
from narrowcast.files.archive import walk
from narrowcast.files.hashing import hash_file
from narrowcast.files.replacing import STAGING_PREFIX, can_swap, replace_folder
from narrowcast.graph.selection import Name, is_graph, own_graphs
from narrowcast.inputs.destinations import names_a_file, superseded_files, with_data
from narrowcast.inputs.marker import MARKER, mark
from narrowcast.inputs.packing import write_zip
from narrowcast.report import Report


def save_result(
    result: Path, destination: Path, *, is_folder: bool, force: bool = False
) -> list[Path]:
    """Copy the files under `result` to `destination`, and return those written."""
    with staging_folder(destination) as staging:
        if destination.suffix.lower() == ".zip":
            write_zip(staging / "result", files_under(result))
            return place_files([staging / "result"], destination)
        for name, file in files_under(result).items():  # `copytree` would keep a private mode
            (copy := staging / "result" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return place_result(staging / "result", destination, is_folder=is_folder, force=force)


def with_digests(report: Report, written: Sequence[Path], destination: Path) -> Report:
    """Return the report with the files as they were saved, which may have new names."""
    if destination.is_dir():
        return report
    members = report.files if destination.suffix.lower() == ".zip" else {}
    files = members | {file.name: hash_file(file) for file in written}
    return report.model_copy(update={"files": files})


def files_under(folder: Path) -> dict[Name, Path]:
    return {name: folder / name for name in walk(folder)}


def place_result(result: Path, destination: Path, *, is_folder: bool, force: bool) -> list[Path]:
    """Move the files under `result` to `destination`, and return where they are, models first."""
    files = files_under(result)
    if not is_folder or names_a_file(destination):
        graphs = own_graphs(files) if is_folder else list(filter(is_graph, files))
        parts = (part for name in graphs for part in with_data(files[name]))
        return place_files(list(dict.fromkeys(parts)), destination)
    mark(result)
    earlier = superseded_files(destination, files, force=force)
    # If the files must move one by one, no graph is ever without its data, nor any file unmarked.
    names, dropped = sorted(files, key=is_graph), sorted(earlier, key=is_graph, reverse=True)
    replace_folder(destination, result, [MARKER, *names], [*dropped, MARKER])
    return [destination / name for name in sorted(files, key=lambda name: not is_graph(name))]


@contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    """This is on the destination's disk, so that a finished result appears there in one step."""
    parent = destination.parent if destination.is_file() else destination.resolve().parent
    if destination.is_dir() and not can_swap(destination):
        parent = destination
    try:
        parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error.strerror}") from None
    with staging:
        yield Path(staging.name)


def place_files(files: Sequence[Path], destination: Path) -> list[Path]:
    """Move a job's files to `destination`, and return where they are, models first.

    One model takes that name, and its external data `NAME.data`. The files of a set of models go
    beside it as `STEM.MEMBER`, so that none replaces an original.
    """
    models = [file for file in files if file.suffix.lower() == ".onnx"] or list(files[:1])
    data = [file for file in files if file not in models]
    names = {file.name: f"{destination.stem}.{file.name}" for file in files}
    if len(models) == 1:
        names[models[0].name] = destination.name
        if len(data) == 1:
            names[data[0].name] = f"{destination.name}.data"
    for model in models if data else ():
        _rename_external_data(model, names)
    places = {file: destination.with_name(names[file.name]) for file in [*models, *data]}
    for model in models if data else ():  # an old graph would read the new weights as its own
        places[model].unlink(missing_ok=True)
    for file, place in reversed(places.items()):  # a model appears only after its data
        shutil.move(file, place)
    return list(places.values())


def _rename_external_data(path: Path, names: Mapping[str, str]) -> None:
    import onnx

    from narrowcast.graph.stored_tensors import all_tensors

    model = onnx.load_model_from_string(path.read_bytes())
    for tensor in all_tensors(model, path.name):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = names[PurePosixPath(entry.value).name]
    path.write_bytes(model.SerializeToString())
