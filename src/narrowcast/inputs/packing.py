"""Makes one file of several to send them, and several again on arrival."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from narrowcast.errors import DataError, ModelError
from narrowcast.files.archive import COPY_BYTES
from narrowcast.files.limits import DEFAULT_LIMITS

# What needs ONNX is imported late: most users of the client never pay for it.


def write_zip(path: Path, files: Mapping[str, Path]) -> None:
    """The same files always give the same bytes, so a server recognises them."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(files):
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o100644 << 16
            member.file_size = files[name].stat().st_size
            with files[name].open("rb") as source, archive.open(member, "w") as packed:
                shutil.copyfileobj(source, packed, COPY_BYTES)


@contextmanager
def packed_model(path: Path) -> Iterator[Path]:
    """`path` itself, or a zip of it with its external data."""
    if not path.is_file():
        raise ModelError(f"{path} is not a file: name one .onnx file, or a zip of several")
    data = _external_data(path)
    with _zipped(path.stem, {f"{path.stem}.onnx": path, **data} if data else {}) as packed:
        yield packed or path


@contextmanager
def packed_dataset(path: Path) -> Iterator[Path]:
    """`path` itself, or a zip of it if it is a folder."""
    from narrowcast.data.files import walk

    files = {str(name): path / name for name in walk(path)}
    if not files and not path.is_file():
        raise DataError(f"{path} is missing or empty: name a file or a folder of samples")
    with _zipped(path.resolve().name, files) as packed:
        yield packed or path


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
    for file, place in reversed(places.items()):  # a model appears only after its data
        shutil.move(file, place)
    return list(places.values())


@contextmanager
def _zipped(stem: str, files: Mapping[str, Path]) -> Iterator[Path | None]:
    if not files:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="narrowcast-") as folder:
        write_zip(Path(folder, f"{stem}.zip"), files)
        yield Path(folder, f"{stem}.zip")


def _external_data(path: Path) -> dict[str, Path]:
    import onnx
    from google.protobuf.message import DecodeError

    from narrowcast.graph.stored_tensors import check_tensors

    if zipfile.is_zipfile(path) or path.stat().st_size >= 2**31:
        return {}
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:  # the server says what the file is instead
        return {}
    return check_tensors(model, path, path.name, DEFAULT_LIMITS)


def _rename_external_data(path: Path, names: Mapping[str, str]) -> None:
    import onnx

    from narrowcast.graph.stored_tensors import all_tensors

    model = onnx.load_model_from_string(path.read_bytes())
    for tensor in all_tensors(model, path.name):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = names[entry.value]
    path.write_bytes(model.SerializeToString())
