"""Makes one file of several to send them."""

import logging
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from narrowcast.data.files import is_hidden_image
from narrowcast.errors import DataError, ModelError
from narrowcast.files import sniff
from narrowcast.files.archive import COPY_BYTES, clutter_in, open_zip, unpack_zip, walk
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.graph.folder import ZIP_COMMENT
from narrowcast.graph.selection import Name, explain_strays, is_graph
from narrowcast.inputs.folders import find_strays, read_folder

# What needs ONNX is imported late: most users of the client never pay for it.


def write_zip(path: Path, files: Mapping[Name, Path | None], comment: bytes = b"") -> None:
    """The same files always give the same bytes, so a server recognises them. None is empty."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name in sorted(files, key=str):
            member, file = zipfile.ZipInfo(str(name)), files[name]
            member.create_system, member.external_attr = 3, 0o100644 << 16
            if file is None:
                archive.writestr(member, b"")
                continue
            member.file_size = file.stat().st_size
            with file.open("rb") as source, archive.open(member, "w") as packed:
                shutil.copyfileobj(source, packed, COPY_BYTES)


@contextmanager
def packed_model(path: Path) -> Iterator[Path]:
    """`path` itself, or a zip of it with its external data, or of what a job needs of a folder."""
    if not path.exists():
        raise ModelError(f"{path} does not exist: name an .onnx file, a folder or a zip")
    with tempfile.TemporaryDirectory(prefix="narrowcast-") as scratch:
        files: Mapping[Name, Path | None]
        stem, comment, strays = path.stem, b"", []
        if path.is_dir():
            needed = read_folder(path)
            for name in filter(is_graph, needed.files):
                _external_data(needed.files[name])  # names a fault before anything is sent
            files = dict.fromkeys(needed.left_out) | needed.files
            stem, comment, strays = path.resolve().name, ZIP_COMMENT, needed.strays
        elif sniff.is_zip(sniff.read_head(path, path.name, ModelError)):
            files, strays, comment = _without_strays(path, Path(scratch))
        else:
            data = {Name(location): file for location, file in _external_data(path).items()}
            files = {Name(f"{stem}.onnx"): path, **data} if data else {}
        for note in explain_strays(strays):
            logging.getLogger(__name__).warning(note)
        with _zipped(stem, files, comment) as packed:
            yield packed or path


@contextmanager
def packed_dataset(path: Path) -> Iterator[Path]:
    """`path` itself, or a zip of it if it is a folder."""
    files = {name: path / name for name in walk(path)}
    if not files and not path.is_file():
        raise DataError(f"{path} is missing or empty: name a file or a folder of samples")
    # Hidden images go as empty files, so that the server can count them too.
    hidden = filter(is_hidden_image, clutter_in(path)) if files else ()
    with _zipped(path.resolve().name, dict.fromkeys(hidden) | files) as packed:
        yield packed or path


@contextmanager
def _zipped(
    stem: str, files: Mapping[Name, Path | None], comment: bytes = b""
) -> Iterator[Path | None]:
    if not files:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="narrowcast-") as folder:
        write_zip(Path(folder, f"{stem}.zip"), files, comment)
        yield Path(folder, f"{stem}.zip")


def _without_strays(path: Path, scratch: Path) -> tuple[dict[Name, Path], list[Name], bytes]:
    """Return the files for a new zip, or none if this one can go as it is; strays; the comment."""
    names = unpack_zip(path, scratch, name=path.name, limits=DEFAULT_LIMITS, error=ModelError)
    strays = find_strays({name: scratch / name for name in names})
    with open_zip(path, path.name, DEFAULT_LIMITS, ModelError) as archive:
        kept = set(names).difference(strays) if strays or clutter_in(path) else ()
        return {name: scratch / name for name in kept}, strays, archive.comment


def _external_data(path: Path) -> dict[str, Path]:
    import onnx
    from google.protobuf.message import DecodeError

    from narrowcast.graph.stored_tensors import check_tensors

    if path.stat().st_size >= 2**31:
        return {}
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:  # the server says what the file is instead
        return {}
    return check_tensors(model, path, path.name, DEFAULT_LIMITS)
