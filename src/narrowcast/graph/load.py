"""Read a user's model file, folder or zip into the IR."""

import hashlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from filecmp import cmp
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir
import safetensors
from google.protobuf.message import DecodeError

from narrowcast.errors import InputError, ModelError
from narrowcast.errors.exhaustion import is_out_of_memory
from narrowcast.errors.wording import quoted
from narrowcast.files import sniff
from narrowcast.files.archive import unpack_zip
from narrowcast.files.hashing import hash_file, hash_files
from narrowcast.files.limits import DEFAULT_LIMITS, Limits
from narrowcast.graph.config import CONFIG, GENAI_CONFIG, PREPARING, read_object
from narrowcast.graph.expansion import check_expansion
from narrowcast.graph.folder import ModelFolder, list_folder, zipped_folder
from narrowcast.graph.ir_gaps import densify_initializers, hide_map_types
from narrowcast.graph.selection import (
    EXPORT,
    ROOT,
    Name,
    by_base_name,
    default_build,
    explain_strays,
    is_graph,
    other_builds,
    select_files,
)
from narrowcast.graph.stored_tensors import check_tensors, external_extents
from narrowcast.graph.structure import check_structure

PROTOBUF_LIMIT = 2**31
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
    data: dict[str, list[str]]
    """These are the locations of each model's external data files."""
    size_bytes: int
    sha256: str
    """This is the digest of the only file, or else of all the files' names and contents."""
    graphs_sha256: str
    """This digest leaves the companions out."""
    other_builds: list[Name] = field(default_factory=list)
    """A model folder also holds its graphs in these less precise files."""
    companions: dict[str, Path] = field(default_factory=dict)
    """These are a model folder's other files, by name, or by path in a module's folder."""
    folder: ModelFolder | None = None
    notes: list[str] = field(default_factory=list)
    checkpoint: dict[Name, Path] = field(default_factory=dict)
    """These weights take the place of the models, until they are exported."""


def load_models(
    path: Path, work_dir: Path, *, limits: Limits = DEFAULT_LIMITS, filename: str | None = None
) -> ModelSet:
    """Load and validate what `path` holds. The result reads from `work_dir` while it is in use."""
    path, name = path.absolute(), filename or path.name
    if path.is_dir():
        return _load_folder(list_folder(path), filename or path.resolve().name, work_dir, limits)
    if not sniff.is_zip(sniff.read_head(path, name, ModelError)):
        return _load_files({path: name}, work_dir, limits)
    unpacked = _new_folder(work_dir)
    members = unpack_zip(path, unpacked, name=name, limits=limits, error=ModelError)
    if (top := zipped_folder(path, name, limits)) is not None:
        listed = {member.relative_to(top): unpacked / member for member in members}
        return _load_folder(listed, name, work_dir, limits)
    if not (sources := {unpacked / member: str(member) for member in members if is_graph(member)}):
        raise ModelError(_explain_zip(name, members))
    loaded = _load_files(sources, work_dir, limits)
    # Without a config this is no folder, but what prepares the model's inputs still serves.
    beside = {m.name: unpacked / m for m in reversed(members) if m.name in PREPARING}
    if not beside:
        return loaded
    digest = hashlib.sha256((loaded.sha256 + hash_files(beside)).encode()).hexdigest()
    return replace(loaded, companions=beside, sha256=digest)


def load_graph(path: Path) -> ir.Model:
    """Load one file that `load_models` has accepted, or that Narrowcast wrote."""
    return _deserialize(_parse(path, path.name), path.parent, path.name, DEFAULT_LIMITS)


def external_data_locations(path: Path) -> list[str]:
    """Return the files that hold a model's weights, or none if the model is unreadable."""
    try:
        return list(external_extents(_parse(path, path.name), path.name, DEFAULT_LIMITS))
    except InputError:
        return []


def _load_files(sources: Mapping[Path, str], work_dir: Path, limits: Limits) -> ModelSet:
    """`sources` maps the path of each model to the name that error messages use for it."""
    models, paths, locations = {}, {}, {}
    files: dict[Path, str] = {}
    for source, shown in sources.items():
        name = source.name if is_graph(source) else "model.onnx"
        if name in models:
            raise ModelError(f'the zip holds two models named "{name}": rename one')
        proto = _parse(source, shown)
        check_expansion(proto, shown, limits)
        data = check_tensors(proto, source, shown, limits)
        files |= {source: name} | {file: f"{name}/{location}" for location, file in data.items()}
        paths[name], locations[name] = _without_links(source, data, work_dir), list(data)
        models[name] = _deserialize(proto, paths[name].parent, shown, limits)
    digest = hash_file(*files) if len(files) == 1 else hash_files({n: f for f, n in files.items()})
    return ModelSet(
        models=models,
        paths=paths,
        data=locations,
        size_bytes=sum(file.stat().st_size for file in files),
        sha256=digest,
        graphs_sha256=digest,
    )


def _load_folder(
    listed: Mapping[Name, Path], shown: str, work_dir: Path, limits: Limits
) -> ModelSet:
    selection = select_files(listed, listed.__getitem__, shown)
    if selection.checkpoint:
        _check_exportable(read_object(listed[Name(CONFIG)], CONFIG), shown)
        loaded = _describe_checkpoint({name: listed[name] for name in selection.checkpoint})
    else:
        loaded = _load_files({listed[n]: str(n) for n in selection.graphs}, work_dir, limits)
    graphs = dict(zip(loaded.models, selection.graphs, strict=True))
    data = {graphs[name].parent / part for name, parts in loaded.data.items() for part in parts}
    companions = {name: listed[name] for name in selection.companions if name not in data}
    for name, file in companions.items():
        if not (file.is_file() and os.access(file, os.R_OK)):
            raise ModelError(f"{name} in {shown} cannot be read: restore the file, or remove it")
    near = by_base_name(companions, selection.graphs[0].parent if graphs else ROOT)
    near |= {str(name): name for name in companions if name not in near.values()}
    _check_configured(loaded.models, near.keys(), shown)
    notes = selection.notes
    copies = {
        n: default_build(g) for n, g in graphs.items() if default_build(g) in selection.left_out
    }
    if left_out := [n for n in selection.left_out if n not in (*data, *copies.values())]:
        notes = [*notes, f"The result leaves out other builds and weights: {quoted(left_out)}."]
    notes = [*notes, *explain_strays([name for name in selection.strays if name not in data])]
    digests = loaded.sha256 + hash_files({str(name): file for name, file in companions.items()})
    return replace(
        loaded,
        sha256=hashlib.sha256(digests.encode()).hexdigest(),
        other_builds=[
            name
            for name in other_builds(selection)
            if not any(cmp(listed[name], listed[g], shallow=False) for g in graphs.values())
        ],
        companions={base: companions[name] for base, name in near.items()},
        folder=ModelFolder(graphs, loaded.data, companions, copies),
        notes=notes,
    )


def _check_exportable(config: Mapping[str, object], shown: str) -> None:
    if not isinstance(config.get("model_type"), str):
        raise ModelError(
            f"the {CONFIG} of {shown} has no model_type, so it is no checkpoint of Transformers: "
            "export the model to ONNX with its own library"
        )
    if config.get("quantization_config"):
        raise ModelError(f"{shown} is quantized already: give the checkpoint that it was made from")


def _describe_checkpoint(weights: dict[Name, Path]) -> ModelSet:
    for name in (name for name in weights if name.suffix == ".safetensors"):
        kind = sniff.looks_like(sniff.read_head(weights[name], str(name), ModelError))
        try:
            safetensors.safe_open(weights[name], "numpy")
        except safetensors.SafetensorError as error:
            cause = error if kind in (None, sniff.SAFETENSORS) else f"it looks like {kind}"
            raise ModelError(f"{name} is damaged ({cause}): download or save it again") from None
    size = sum(file.stat().st_size for file in weights.values())
    digest = hash_files({str(name): file for name, file in weights.items()})
    return ModelSet({}, {}, {}, size, digest, digest, checkpoint=weights)


def _check_configured(models: Mapping[str, ir.Model], files: Collection[str], shown: str) -> None:
    inputs = (value.name or "" for model in models.values() for value in model.graph.inputs)
    generates = any(name.startswith(("past_key_values", "encoder_hidden")) for name in inputs)
    if generates and CONFIG not in files and GENAI_CONFIG not in files:
        raise ModelError(
            f"{shown} holds a model that generates text, but neither {CONFIG} nor {GENAI_CONFIG}: "
            "add the file that was exported with it"
        )


def _explain_zip(name: str, members: list[PurePosixPath]) -> str:
    for member in members:
        if kind := _FOREIGN_ZIPS.get(member.name):
            return f"{name} is not an ONNX model but {kind}: {EXPORT}"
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
            except DecodeError as error:
                if is_out_of_memory(error):
                    raise MemoryError from error
                proto.Clear()
    if proto.HasField("graph"):
        return proto
    kind = sniff.looks_like(head) or ("a text file" if sniff.is_text(head) else None)
    if kind is not None:
        remedy = EXPORT if kind in (sniff.PICKLE, sniff.SAFETENSORS) else "give the .onnx file"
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
    raise ModelError(f"{name} is not an ONNX model: {EXPORT}")


def _without_links(model: Path, data: dict[str, Path], work_dir: Path) -> Path:
    """Copy a model whose external data is behind a link, which ONNX's libraries refuse."""
    if not any(file.is_symlink() or file.stat().st_nlink > 1 for file in data.values()):
        return model
    folder = _new_folder(work_dir)
    for location, file in {model.name: model, **data}.items():
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / location)
    return folder / model.name


def _deserialize(proto: onnx.ModelProto, folder: Path, name: str, limits: Limits) -> ir.Model:
    hide_map_types(proto)
    densify_initializers(proto, name, limits)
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
