"""Read a user's model file, or zip of models, into the IR."""

import mmap
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from narrowcast.errors import InputError, ModelError
from narrowcast.files import sniff
from narrowcast.files.archive import unpack_zip
from narrowcast.files.hashing import hash_file, hash_files
from narrowcast.files.limits import DEFAULT_LIMITS, Limits
from narrowcast.graph.ir_gaps import densify_initializers, hide_map_types
from narrowcast.graph.stored_tensors import check_tensors, external_extents
from narrowcast.graph.structure import check_structure
from narrowcast.wording import quoted

PROTOBUF_LIMIT = 2**31
_EXPORT = "export the model to ONNX first, for instance with `torch.onnx.export` or `optimum-cli`"
_FOREIGN_ZIPS = {
    "data.pkl": "a PyTorch checkpoint",
    "model.weights.h5": "a Keras model",
    "saved_model.pb": "a TensorFlow SavedModel",
}


@dataclass(frozen=True)
class ModelSet:
    """A model set holds one model, or several that are tuned together."""

    models: dict[str, ir.Model]
    """The keys are file names. External data stays on disk until it is read. Map types are
    hidden: see `ir_gaps.restore_map_types`."""
    paths: dict[str, Path]
    """These are the models' files on disk, each with its external data beside it."""
    size_bytes: int
    sha256: str
    """This is the digest of the only file, or else of all the files' names and contents."""
    companions: dict[str, Path]
    """These are a model folder's other files, such as configs and the tokenizer, by name."""


def load_models(
    path: Path, work_dir: Path, *, limits: Limits = DEFAULT_LIMITS, filename: str | None = None
) -> ModelSet:
    """Load and validate what `path` holds. The result reads from `work_dir` while it is in use."""
    models, paths = {}, {}
    files: dict[Path, str] = {}
    sources = _find_models(path.absolute(), filename or path.name, work_dir, limits)
    for source, shown in sources.items():
        name = source.name if source.suffix.lower() == ".onnx" else "model.onnx"
        if name in models:
            raise ModelError(f'the zip holds two models named "{name}": rename one')
        proto = _parse(source, shown)
        data = check_tensors(proto, source, shown, limits)
        files |= {source: name} | {file: f"{name}/{location}" for location, file in data.items()}
        paths[name] = _without_links(source, data, work_dir)
        hide_map_types(proto)
        densify_initializers(proto, shown, limits)
        models[name] = _deserialize(proto, paths[name].parent, shown)
    alone = len(files) == 1
    return ModelSet(
        models=models,
        paths=paths,
        size_bytes=sum(file.stat().st_size for file in files),
        sha256=hash_file(*files) if alone else hash_files({n: f for f, n in files.items()}),
        companions={f.name: f for f in path.absolute().glob("*") if f.is_file() and f not in files},
    )


def external_data_locations(path: Path) -> list[str]:
    """Return the files that hold a model's weights, or none if the model is unreadable."""
    try:
        return list(external_extents(_parse(path, path.name), path.name, DEFAULT_LIMITS))
    except InputError:
        return []


def _find_models(path: Path, name: str, work_dir: Path, limits: Limits) -> dict[Path, str]:
    """Map the path of each model to the name that error messages use for it."""
    if path.is_dir():
        if not (found := sorted(path.glob("*.onnx"))):
            raise ModelError(f"{path} is a folder with no .onnx file in it: {_EXPORT}")
        return {file: file.name for file in found}
    if not sniff.is_zip(sniff.read_head(path, name, ModelError)):
        return {path: name}
    folder = _new_folder(work_dir)
    members = unpack_zip(path, folder, name=name, limits=limits, error=ModelError)
    models = {folder / m: str(m) for m in members if m.suffix.lower() == ".onnx"}
    if not models:
        raise ModelError(_explain_zip(name, members))
    return models


def _explain_zip(name: str, members: list[PurePosixPath]) -> str:
    for member in members:
        if kind := _FOREIGN_ZIPS.get(member.name):
            return f"{name} is not an ONNX model but {kind}: {_EXPORT}"
    if members and all(member.suffix in (".npy", ".npz") for member in members):
        return f"{name} is not an ONNX model but NumPy arrays: give it as the data"
    return f"{name} is a zip with no .onnx file in it, only {quoted(members)}: add the ONNX model"


def _parse(path: Path, name: str) -> onnx.ModelProto:
    head = sniff.read_head(path, name, ModelError)
    proto, size = onnx.ModelProto(), path.stat().st_size
    if size < PROTOBUF_LIMIT:
        # Parsing from a mapping spares a second copy of the weights in memory.
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        ):
            try:
                with memoryview(mapped) as view:
                    proto.ParseFromString(view)  # type: ignore[arg-type]
            except DecodeError:
                proto.Clear()
    if proto.HasField("graph"):
        return proto
    kind = sniff.looks_like(head) or ("a text file" if sniff.is_text(head) else None)
    if kind is not None:
        remedy = _EXPORT if kind in (sniff.PICKLE, sniff.SAFETENSORS) else "give the .onnx file"
        raise ModelError(f"{name} is not an ONNX model; it looks like {kind}: {remedy}")
    if size >= PROTOBUF_LIMIT:
        raise ModelError(
            f"{name} has {size:,} bytes but an ONNX file holds at most 2 GB: "
            "save the model with external data"
        )
    if head[0] == 0x08:  # every exporter writes the IR version first
        raise ModelError(
            f"{name} starts like an ONNX model but is truncated or damaged ({size:,} bytes): "
            "download or export it again"
        )
    raise ModelError(f"{name} is not an ONNX model: {_EXPORT}")


def _without_links(model: Path, data: dict[str, Path], work_dir: Path) -> Path:
    """Copy a model whose external data is behind a link, which ONNX's libraries refuse."""
    if not any(file.is_symlink() or file.stat().st_nlink > 1 for file in data.values()):
        return model
    folder = _new_folder(work_dir)
    for location, file in {model.name: model, **data}.items():
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / location)
    return folder / model.name


def _deserialize(proto: onnx.ModelProto, folder: Path, name: str) -> ir.Model:
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, TypeError, NotImplementedError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"{name} is not a valid ONNX model: {cause}") from None
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        ir.external_data.set_base_dir(graph, folder)
    check_structure(model, name)
    return model


def _new_folder(work_dir: Path) -> Path:
    work_dir.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="model-", dir=work_dir)).absolute()
