"""Check that every tensor of a model is whole, in the file or beside it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
import safetensors

from narrowcast.errors import ModelError
from narrowcast.files.archive import inside
from narrowcast.files.limits import DEFAULT_LIMITS, Limits
from narrowcast.files.sniff import read_head

_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def check_tensors(model: onnx.ModelProto, path: Path, name: str, limits: Limits) -> dict[str, Path]:
    """Return the external data files by location. None is opened before it is known to be safe."""
    extents = external_extents(model, name, limits)
    return {location: _find(location, end, path, name) for location, end in extents.items()}


def external_extents(model: onnx.ModelProto, name: str, limits: Limits) -> dict[str, int]:
    """Check the tensors, and return the bytes that each external data file must have."""
    extents: dict[str, int] = {}
    for tensor in all_tensors(model, name, limits):
        size = _byte_size(tensor, name)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            location, end = _external_extent(tensor, size, name)
            extents[location] = max(end, extents.get(location, 0))
        else:
            _check_inline(tensor, size, name)
    return extents


def external_values(path: Path) -> int:
    """Count the values that an accepted model's main graph keeps in other files."""
    stored = onnx.load_model_from_string(path.read_bytes()).graph.initializer
    return sum(math.prod(t.dims) for t in stored if t.data_location == t.EXTERNAL)


def stored_values(checkpoint: Iterable[Path]) -> Counter[str]:
    """Count the values in safetensors files by the name of their type."""
    counts = Counter[str]()
    for path in checkpoint:
        with safetensors.safe_open(path, "numpy") as file:
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return counts


def read_external(tensor: onnx.TensorProto, folder: Path) -> bytes:
    """Read the external bytes of a tensor that `check_tensors` has accepted."""
    size = _byte_size(tensor, tensor.name)
    location, end = _external_extent(tensor, size, tensor.name)
    with (folder / location).open("rb") as file:
        file.seek(end - size)
        return file.read(size)


def all_tensors(
    model: onnx.ModelProto, name: str, limits: Limits = DEFAULT_LIMITS
) -> Iterator[onnx.TensorProto]:
    def in_graph(graph: onnx.GraphProto, depth: int) -> Iterator[onnx.TensorProto]:
        limits.check_depth(depth, name)
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        for node in graph.node:
            yield from in_attributes(node.attribute, depth)

    def in_attributes(
        attributes: Iterable[onnx.AttributeProto], depth: int
    ) -> Iterator[onnx.TensorProto]:
        for attribute in attributes:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            single = attribute.HasField("sparse_tensor")
            for sparse in [attribute.sparse_tensor] if single else attribute.sparse_tensors:
                yield from (sparse.values, sparse.indices)
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from in_graph(graph, depth + 1)

    yield from in_graph(model.graph, 0)
    for function in model.functions:
        yield from in_attributes(function.attribute_proto, 0)
        for node in function.node:
            yield from in_attributes(node.attribute, 0)


def _byte_size(tensor: onnx.TensorProto, name: str) -> int:
    if tensor.data_type == onnx.TensorProto.STRING:
        return 0
    try:
        bits = ir.DataType(tensor.data_type).bitwidth
    except (ValueError, TypeError):
        bits = None
    if bits is None or any(dim < 0 for dim in tensor.dims):
        raise ModelError(
            f'{name} is invalid: tensor "{tensor.name}" has no valid type or shape; export it again'
        )
    return (math.prod(tensor.dims) * bits + 7) // 8


def _check_inline(tensor: onnx.TensorProto, size: int, name: str) -> None:
    if tensor.HasField("raw_data"):
        whole = len(tensor.raw_data) >= size
    elif tensor.data_type == onnx.TensorProto.FLOAT:
        whole = 4 * len(tensor.float_data) == size
    else:
        whole = size == 0 or any(getattr(tensor, field) for field in _TYPED_FIELDS)
    if not whole:
        raise ModelError(
            f'{name} is invalid: tensor "{tensor.name}" does not hold the values that its shape '
            f"{list(tensor.dims)} needs; export the model again"
        )


def _external_extent(tensor: onnx.TensorProto, size: int, name: str) -> tuple[str, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if not isinstance(location, str) or inside(location) is None:
        raise ModelError(
            f'{name} keeps tensor "{tensor.name}" at {location!r}, outside its own folder: '
            "save the model again with its external data beside it"
        )
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    are_numbers = all(text.isascii() and text.isdigit() for text in (offset, length))
    if not are_numbers or len(offset + length) > 40 or int(length) not in (0, size):
        raise ModelError(
            f'{name} is invalid: external tensor "{tensor.name}" needs {size:,} bytes but has '
            f"offset {offset!r} and length {length!r}; export the model again"
        )
    return location, int(offset) + size


def _find(location: str, end: int, model_path: Path, name: str) -> Path:
    path = model_path.parent / location
    try:
        target, present = path.resolve(), path.is_file()
    except (OSError, RuntimeError):  # an overlong name, or a loop of links
        target, present = model_path, False
    # In a Hugging Face cache the model and its data are both links into one other folder.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if not any(target.is_relative_to(folder) for folder in folders):
        raise ModelError(
            f'the external data "{location}" of {name} is a link that leaves the model\'s folder: '
            "put the file itself there"
        )
    if not present:
        raise ModelError(
            f'{name} keeps its weights in the external data file "{location}", which is missing: '
            "put it beside the model, and upload the two as one zip"
        )
    if (size := target.stat().st_size) < end:
        read_head(target, f'the external data "{location}"', ModelError)
        raise ModelError(
            f'the external data "{location}" has {size:,} bytes but {name} needs {end:,}: '
            "it is truncated or belongs to another model; copy it again"
        )
    return path
