"""Makes the one file that is stored from the pieces of an upload.

The pieces are the request's files, with a stored upload or a model on the Hub that they join.
"""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

from narrowcast.data.files import File, lone_suffix
from narrowcast.data.settings import is_companion
from narrowcast.data.tables.sources import TABLE_SUFFIXES
from narrowcast.errors import InputError
from narrowcast.files import sniff
from narrowcast.files.archive import unpack_zip
from narrowcast.graph.selection import GRAPH_FOLDER, Name, is_graph, is_safetensors
from narrowcast.inputs.folders import find_strays
from narrowcast.inputs.packing import write_zip
from narrowcast.service.backend import Backend
from narrowcast.service.storage.blobs import HashedFile
from narrowcast.service.storage.queries import find
from narrowcast.service.storage.tables import ModelRow, UploadRow
from narrowcast.service.uploads.hub import fetch_from_hub
from narrowcast.service.uploads.multipart import BASE_FIELDS, Form, check_size

_PART = re.compile(r"(labels?|metadata)\.\w+|.*([._]data|\.bin)", re.IGNORECASE)


def assemble(
    form: Form, backend: Backend, table: type[UploadRow], folder: Path
) -> tuple[str, HashedFile]:
    """Return the file's name, made harmless, and the file, which lies in `folder`."""
    if len(form.files) == 1 and not form.fields.keys() & BASE_FIELDS:
        ((name, file),) = form.files.items()
        return name.name, file
    base = _fetch_base(form.fields, backend, table, folder)
    pieces = base | {name: file.path for name, file in form.files.items()}
    if len(pieces) == 1:
        ((name, path),) = pieces.items()
        return name.name, HashedFile.of(path)

    main = next((name for name in pieces if not _explains(name)), next(iter(pieces)))
    title = main.parts[0] if len(main.parts) > 1 else main.stem
    zips, comment = [n for n in pieces if n.suffix.lower() == ".zip" and len(n.parts) == 1], b""
    members: dict[Name, Path] = {}
    if len(zips) == 1:  # the other pieces join what it holds, and replace files of their names
        archive, unpacked = pieces.pop(zips[0]), folder / "unzipped"
        limits = backend.settings.limits
        held = unpack_zip(archive, unpacked, name=str(zips[0]), limits=limits, error=InputError)
        members = {name: unpacked / name for name in held}
        with zipfile.ZipFile(archive) as opened:
            comment = opened.comment
    top = _model_folder([*members, *pieces]) if table is ModelRow else Name()
    members |= {top / name if len(name.parts) == 1 else name: path for name, path in pieces.items()}
    # A browser sends a folder whole. Strays keep only their names, which the job's notes list.
    strays = find_strays(members) if table is ModelRow else []
    write_zip(packed := folder / "packed", members | dict.fromkeys(strays), comment)
    check_size(packed.stat().st_size, backend.settings.max_upload_bytes)
    return f"{title}.zip", HashedFile.of(packed)


def _fetch_base(
    fields: Mapping[str, str], backend: Backend, table: type[UploadRow], folder: Path
) -> dict[Name, Path]:
    if fields.keys() >= BASE_FIELDS:
        raise InputError("the request names both a stored upload and an address: give one")
    if "address" in fields:
        if table is not ModelRow:
            raise InputError("only a model can come from the Hub: send the samples as files")
        path = fetch_from_hub(fields["address"], folder, backend.settings)
        return {Name(path.name): path}
    if "stored" not in fields:
        return {}
    with backend.database.read() as session:
        row = find(session, table, fields["stored"])
    backend.blobs.fetch(row.sha256, path := folder / "stored")
    # A lone file is read by its content, but one in a zip by its name.
    if table is ModelRow:
        suffix = (
            ".zip" if sniff.is_zip(sniff.read_head(path, row.file_name, InputError)) else ".onnx"
        )
    else:
        suffix = lone_suffix(path, row.file_name, backend.settings.limits) or ".zip"
    name = row.file_name.replace("/", "_").lstrip(".") or "stored"
    own = Name(name).suffix.lower()
    is_right = own == suffix or {own, suffix} <= {*TABLE_SUFFIXES}
    return {Name(name if is_right else name + suffix): path}


def _explains(name: Name) -> bool:
    """Whether a loose file only describes or completes the one that the upload is named after."""
    is_setting = is_companion(File(Path(name), str(name), name.suffix))
    return len(name.parts) == 1 and (is_setting or bool(_PART.fullmatch(name.name)))


def _model_folder(names: list[Name]) -> Name:
    """The folder that holds the model, which loose configs belong in."""
    models = list(filter(is_graph, names)) or list(filter(is_safetensors, names))
    tops = {Name(*name.parent.parts[:1]) for name in models}
    shared = {Name(name.parts[0]) for name in names if len(name.parts) > 1}
    return tops.pop() if len(tops) == 1 and tops == shared and tops != {GRAPH_FOLDER} else Name()
