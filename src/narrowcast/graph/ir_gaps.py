"""Work around what `onnx_ir` cannot represent: map types and sparse initializers."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from narrowcast.errors import ModelError
from narrowcast.files.limits import Limits

MAP_DOMAIN = "narrowcast.map"


def hide_map_types(model: onnx.ModelProto) -> None:
    """Turn each map type, such as ZipMap's, into an opaque type that spells it in its name."""
    for leaf in _leaf_types(model):
        if leaf.HasField("map_type"):
            spelled = leaf.map_type.SerializeToString().hex()
            leaf.opaque_type.domain, leaf.opaque_type.name = MAP_DOMAIN, spelled


def restore_map_types(model: onnx.ModelProto) -> None:
    """Undo `hide_map_types`. Every proto made from a loaded model needs this before use."""
    for leaf in _leaf_types(model):
        if leaf.HasField("opaque_type") and leaf.opaque_type.domain == MAP_DOMAIN:
            spelled = leaf.opaque_type.name
            leaf.map_type.SetInParent()
            leaf.map_type.ParseFromString(bytes.fromhex(spelled))


def densify_initializers(model: onnx.ModelProto, name: str, limits: Limits) -> None:
    """Store sparse initializers densely, as ONNX Runtime does when it loads them."""
    for graph in _graphs([model.graph]):
        for node in [node for node in graph.node if node.op_type == "Constant" and node.output]:
            if node.attribute and node.attribute[0].HasField("sparse_tensor"):
                graph.sparse_initializer.append(node.attribute[0].sparse_tensor)
                graph.sparse_initializer[-1].values.name = node.output[0]
                graph.node.remove(node)
        for sparse in graph.sparse_initializer:
            try:
                if onnx.TensorProto.EXTERNAL in (
                    sparse.values.data_location,
                    sparse.indices.data_location,
                ):
                    raise ValueError("it is stored as external data")
                values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
                limits.check_unpacked(math.prod(sparse.dims) * values.itemsize, name)
                dense = np.zeros(tuple(sparse.dims), values.dtype)
                if indices.ndim == 1:
                    dense.flat[indices] = values
                else:
                    dense[tuple(indices.T)] = values
            except (ValueError, IndexError, MemoryError) as error:
                raise ModelError(
                    f'sparse tensor "{sparse.values.name}" of {name} cannot be read ({error}): '
                    "export the model with dense weights"
                ) from None
            graph.initializer.append(numpy_helper.from_array(dense, sparse.values.name))
        graph.ClearField("sparse_initializer")


def _graphs(graphs: Iterable[onnx.GraphProto]) -> Iterator[onnx.GraphProto]:
    for graph in graphs:
        yield graph
        for node in graph.node:
            for attribute in node.attribute:
                yield from _graphs([attribute.g] if attribute.HasField("g") else attribute.graphs)


def _leaf_types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    values = [value for function in model.functions for value in function.value_info]
    for graph in _graphs([model.graph]):
        values += [*graph.input, *graph.output, *graph.value_info]
    for value in values:
        leaf = value.type
        while (kind := leaf.WhichOneof("value")) in ("sequence_type", "optional_type"):
            leaf = getattr(leaf, kind).elem_type
        yield leaf
