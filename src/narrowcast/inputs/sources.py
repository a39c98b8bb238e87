"""Turns what a caller gives as model and data into files that a job can read."""

import os
import re
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from narrowcast.errors import DataError, ModelError
from narrowcast.files import sniff
from narrowcast.files.archive import unpack_zip
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.graph.folder import zipped_folder
from narrowcast.graph.selection import GRAPH_FOLDER, Name, by_base_name
from narrowcast.inputs import hub
from narrowcast.inputs.destinations import with_data
from narrowcast.inputs.folders import read_folder
from narrowcast.inputs.marker import outside_results

if TYPE_CHECKING:
    import onnx

    from narrowcast.inputs.attachments import Bundle

StrPath: TypeAlias = str | os.PathLike[str]
ModelSource: TypeAlias = "StrPath | onnx.ModelProto"
DataSource: TypeAlias = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]]
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.onnx)(?<!\.zip)(@\S+)?")


@dataclass(frozen=True)
class Sources:
    model: Path
    data: Path | None
    originals: tuple[Path, ...]
    """The user's own files, which no result may replace."""
    folder: Mapping[Name, Path] | None = None
    """For a model folder, these are the files that a job reads."""
    tuned: Path | None = None
    """A check judges this model."""
    strays: Sequence[Name] = ()
    """These files of the model folder stay behind."""
    address: str | None = None
    """The model came from here on the Hub, at one commit."""


@dataclass(frozen=True)
class Attached:
    """Files that explain the data, where they do not lie in it or beside it."""

    tokenizer: StrPath | None = None
    preprocessor: StrPath | None = None
    labels: StrPath | None = None


def gather_sources(
    model: ModelSource,
    data: DataSource | None,
    scratch: Path,
    attached: Attached | None = None,
    *,
    tuned: "ModelSource | None" = None,
) -> Sources:
    """What is in memory, or must be put together, is written to `scratch`."""
    if tuned is not None:
        sources = gather_sources(model, data, scratch, attached)
        other = gather_sources(tuned, None, Path(tempfile.mkdtemp(dir=scratch)))
        return replace(sources, tuned=other.model, originals=sources.originals + other.originals)
    attached = attached or Attached()
    if data is None and attached != Attached():
        raise DataError("a tokenizer, a preprocessor or labels were given without data: add it")
    address = hub.pin(str(model)) if hub.is_hub_address(model) else None
    given = _model_file(address or model, scratch)
    model_path = _unpacked_if_folder(given, scratch)
    needed = read_folder(model_path) if model_path.is_dir() else None
    folder, strays = (needed.files, needed.strays) if needed else (None, [])
    originals = [*with_data(given), *outside_results(given), *(folder or {}).values()]
    sources = Sources(
        model_path, None, tuple(map(Path.absolute, originals)), folder, None, strays, address
    )
    if data is None:
        return sources
    data_path = _data_file(data, scratch)
    bundle = _bundle(data_path, attached)
    bundle.look_in(data_path.parent, but=by_base_name(folder or {}, GRAPH_FOLDER))
    if folder is None:
        if address is not None:
            hub.fetch_beside(address, bundle.lacking())
        bundle.look_in(model_path.parent)
        if model_path.parent.name == GRAPH_FOLDER.name:
            bundle.look_in(model_path.parent.parent)
    # No reader takes a model for a sample, so a tuned one may lie among the data.
    samples = (file for file in outside_results(data_path) if ".onnx" not in file.suffixes)
    read = map(Path.absolute, [data_path, *samples, *bundle.files])
    return replace(sources, data=bundle.assemble(scratch), originals=(*sources.originals, *read))


def default_destination(model: str, sources: Sources) -> Path:
    if sources.folder is None:
        return Path(f"{Path(model).stem}.tuned.onnx")
    is_file = model.lower().endswith((".zip", ".onnx"))
    return Path(f"{Path(model).stem if is_file else sources.model.resolve().name}.tuned")


def _unpacked_if_folder(model: Path, scratch: Path) -> Path:
    """The destination is checked against a folder's files, and a server is sent only some."""
    if not model.is_file() or not sniff.is_zip(sniff.read_head(model, model.name, ModelError)):
        return model
    if (top := zipped_folder(model, model.name, DEFAULT_LIMITS)) is None:
        return model
    unpacked = scratch / "unpacked" / model.stem
    unpack_zip(model, unpacked, name=model.name, limits=DEFAULT_LIMITS, error=ModelError)
    return unpacked / top


def _bundle(data: Path, attached: Attached) -> "Bundle":
    from narrowcast.data.settings import PREPROCESSOR, TOKENIZER
    from narrowcast.inputs.attachments import Bundle

    bundle = Bundle(data)
    for name, given in ((TOKENIZER, attached.tokenizer), (PREPROCESSOR, attached.preprocessor)):
        if given is not None:
            bundle.attach(name, _local_file(given))
    if attached.labels is not None:
        bundle.attach_labels(_local_file(attached.labels))
    return bundle


def _local_file(source: StrPath) -> Path:
    return hub.fetch_file(str(source)) if hub.is_hub_address(source) else Path(source).expanduser()


def _model_file(model: ModelSource, scratch: Path) -> Path:
    if hub.is_hub_address(model):
        return hub.fetch_model(str(model), scratch)
    if isinstance(model, str | os.PathLike):
        if not Path(model).expanduser().exists() and _HUB_NAME.fullmatch(str(model)):
            raise ModelError(
                f"{model} does not exist: for a model on the Hub, write {hub.SCHEME}"
                f"{'' if '/' in str(model) else 'OWNER/'}{model}"
            )
        return Path(model).expanduser()
    import onnx
    from google.protobuf.message import EncodeError

    if not isinstance(model, onnx.ModelProto):
        raise ModelError(
            f"the model is a {type(model).__name__}: give the folder that its `save_pretrained` "
            "writes, or export it to ONNX, and give its path or its onnx.ModelProto"
        )
    try:
        (scratch / "model.onnx").write_bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        raise ModelError(
            "the model is over 2 GB: save it with external data, and give its path"
        ) from None
    return scratch / "model.onnx"


def _data_file(data: DataSource, scratch: Path) -> Path:
    import numpy as np

    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser()
    if isinstance(data, np.ndarray):
        data = {"arr_0": data}
    if isinstance(data, Mapping):
        return _write_npz(data, scratch / "data.npz")
    feeds = scratch / "feeds"
    feeds.mkdir()
    count = 0
    for count, feed in enumerate(data if isinstance(data, Iterable) else [data], 1):
        if not isinstance(feed, Mapping):
            raise DataError(
                f"the data holds a {type(feed).__name__}: give a path, a dict with an array for "
                "each input, or a list of such dicts"
            )
        _write_npz(feed, feeds / f"{count - 1}.npz")
    if count < 2:
        raise DataError(f"the data is a list of {count} feeds: give at least 2")
    return feeds


def _write_npz(arrays: Mapping[str, Any], path: Path) -> Path:
    """Unlike `numpy.savez`, this gives the same bytes each time, so that the cache applies."""
    import numpy as np

    with zipfile.ZipFile(path, "w") as archive:
        for name, values in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _plain_array(name, values))
    return path


def _plain_array(name: str, values: Any) -> Any:
    import numpy as np

    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f'"{name}" is not one array ({error}): for samples of different shapes, give a list '
            "of feeds"
        ) from None
    if not array.dtype.hasobject:
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    if all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    raise DataError(f'"{name}" holds Python objects: give an array of numbers or strings')
