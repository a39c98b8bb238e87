"""Write models: as drafts that point into the weight file, or as files for the user."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from narrowcast.graph.ir_gaps import restore_map_types
from narrowcast.graph.stored_tensors import all_tensors, read_external
from narrowcast.graph.walk import all_values, name_of
from narrowcast.graph.weights import WeightFile

SINGLE_FILE_LIMIT = 2**31 - 2**20
"""A single file stays below this size, since protocol buffers are limited to 2 GiB."""


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    restore_map_types(proto)
    del proto.metadata_props[:]  # the serializer sorts them
    onnx.helper.set_model_props(proto, model.metadata_props)
    return proto


def save_draft(model: ir.Model, path: Path) -> int:
    """Write the graph beside the weight file, and return the whole model's size in bytes."""
    graph_bytes = path.write_bytes(to_proto(model).SerializeToString())
    return graph_bytes + sum(tensor.nbytes for tensor in _external_tensors(model))


def save_final(
    model: ir.Model,
    path: Path,
    original_names: Mapping[str, str],
    *,
    data_name: str | None = None,
    limit: int = SINGLE_FILE_LIMIT,
) -> list[Path]:
    """Write one file, or two if the model is too large or has a `data_name`. It changes `model`."""
    _restore_names(model, original_names)
    if data_name or save_draft(model, path) > limit:
        data = path.with_name(data_name or f"{path.name}.data")
        _move_weights(model, data)
        save_draft(model, path)
        return [path, data]
    proto = to_proto(model)
    for stored in proto.graph.initializer:
        tensor = model.graph.initializers[stored.name].const_value
        if isinstance(tensor, ir.ExternalTensor):
            stored.ClearField("external_data")
            stored.ClearField("data_location")
            stored.raw_data = tensor.tobytes()
            tensor.release()
    path.write_bytes(proto.SerializeToString())
    return [path]


def save_copy(source: Path, path: Path, *, limit: int = SINGLE_FILE_LIMIT) -> list[Path]:
    """Copy a model with its graph untouched. External data is gathered, as `save_final` does."""
    proto = onnx.load_model_from_string(source.read_bytes())
    external = [t for t in all_tensors(proto, source.name) if t.data_location == t.EXTERNAL]
    if not external:
        return [Path(shutil.copyfile(source, path))]
    data = path.with_name(f"{path.name}.data")
    with data.open("wb") as file:
        for tensor in external:
            offset, length = file.tell(), file.write(read_external(tensor, source.parent))
            del tensor.external_data[:]
            for key, value in {"location": data.name, "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
    fits = data.stat().st_size + proto.ByteSize() <= limit
    for tensor in external if fits else ():
        tensor.raw_data = read_external(tensor, data.parent)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    path.write_bytes(proto.SerializeToString())
    if fits:
        data.unlink()
    return [path] if fits else [path, data]


def save_mapped(source: Path, path: Path) -> Path:
    """Copy a self-contained model, graph untouched, with its weights in a file of their own.

    ONNX Runtime maps such a file, and holds embedded weights twice while it loads them.
    """
    proto = onnx.load_model_from_string(source.read_bytes())
    onnx.save(proto, path, "protobuf", save_as_external_data=True, location=f"{path.name}.data")
    return path


def _move_weights(model: ir.Model, data: Path) -> None:
    data.unlink(missing_ok=True)
    weights = WeightFile(data.parent, data.name)
    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = weights.add(value.const_value)


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def _restore_names(model: ir.Model, originals: Mapping[str, str]) -> None:
    """Restore the original names, except of constants, which members of a set may share."""
    if not originals:
        return
    for value in list(all_values(model)):
        if not value.is_initializer() or value.is_graph_input() or value.is_graph_output():
            value.name = originals.get(name_of(value), value.name)
    for node in model.graph.all_nodes():
        node.name = originals.get(name_of(node), node.name)
