"""Run a large model block by block, with only one block's weights in memory."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from narrowcast.backends.base import KernelRun, Session
from narrowcast.backends.ort_sessions import OrtSession
from narrowcast.data.batch import Feed
from narrowcast.graph.cutting import WeightBlock, cut_into_blocks, look_up_first, widened_weight
from narrowcast.graph.load import load_graph
from narrowcast.graph.stored_tensors import external_values
from narrowcast.graph.walk import name_of
from narrowcast.graph.weights import Array, are_many, is_mapped, mapped, read
from narrowcast.runtime.timing import Run

OpenModel = Callable[[onnx.ModelProto], OrtSession]
_OUTSIZED = 2
"""So many blocks may be far larger than a layer's: the embedding table and the output layer."""


def is_large_file(path: Path) -> bool:
    return are_many(external_values(path))


def blocks_of(path: Path, edit: Callable[[ir.Model], object] = id) -> list[WeightBlock]:
    """Return the blocks of a file's model after `edit`, or none if it is to be run whole."""
    if not is_large_file(path):
        return []
    edit(model := load_graph(path))
    look_up_first(model)
    return cut_into_blocks(model)


class BlockwiseSession(Session):
    """Each block is a session that is fed its weights, which are mapped for that run alone."""

    def __init__(
        self, blocks: Sequence[WeightBlock], open_fed: OpenModel, open_timed: OpenModel
    ) -> None:
        graph = blocks[0].model.graph
        self._outputs, self._open_timed = list(map(name_of, graph.outputs)), open_timed
        self._types = {name_of(v): ir.serde.serialize_value(v).type for v in graph.inputs}
        self._parts: list[_Part] = []
        for block in blocks:
            self._parts.append(part := _Part(block, self._types, open_fed))
            outputs = part.session.inner.get_outputs()
            self._types |= {value.name: _parse_type(value.type) for value in outputs}
        self._last_reader = {name: part for part in self._parts for name in part.given}
        self._timed: dict[str, Session] = {}
        # New memory is slow to touch, so each thread keeps room for any layer's widened weights.
        self._local = threading.local()
        self._room = max(sorted(part.widened for part in self._parts)[:-_OUTSIZED], default=0)

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = outputs or self._outputs
        found = {n: v for part in self.run_in_parts(feed) for n, v in part.items() if n in names}
        return {name: found[name] for name in names}

    def run_in_parts(self, feed: Feed) -> Iterator[dict[str, Any]]:
        for _, _, made in self._walk(feed):
            yield {name: made[name] for name in self._outputs if name in made}

    def bind_parts(self, feed: Feed) -> list[tuple[float, Run]]:
        """One block of each kind is loaded as deployed, and is timed for all of its kind."""
        counts, runs = Counter[str](), dict[str, Run]()
        for part, given, _ in self._walk(feed):
            kind = part.block.kind
            work = f"{kind} {[np.shape(value) for value in given.values()]}"
            if work not in runs:
                if (key := f"{kind} {[*given]}") not in self._timed:
                    types = {name: self._types[name] for name in given}
                    self._timed[key] = self._open_timed(part.block.proto(types))
                runs[work] = self._timed[key].bind(given)
            counts[work] += 1
        return [(counts[work], run) for work, run in runs.items()]

    def kernels(self) -> list[KernelRun]:
        return [run for part in self._parts for run in part.session.kernels()]

    def _walk(self, feed: Feed) -> Iterator[tuple["_Part", Feed, dict[str, Any]]]:
        """Run the blocks in turn. Yield each with its activations and its results."""
        live = dict(feed)
        if not hasattr(self._local, "room"):
            self._local.room = np.empty(self._room, np.float32)
        for part in self._parts:
            given = {name: live[name] for name in part.given if name in live}
            made = part.run(given, self._local.room)
            live = {
                n: v for n, v in (live | made).items() if self._last_reader.get(n, part) != part
            }
            yield part, given, made


class _Part:
    def __init__(
        self, block: WeightBlock, types: Mapping[str, onnx.TypeProto], open_fed: OpenModel
    ) -> None:
        self.block, self.given = block, [name_of(v) for v in block.inputs if v.name in types]
        self._stored = {
            name_of(value): tensor
            for value in block.inputs
            if (tensor := value.const_value) is not None
            and (is_mapped(tensor) or value.is_graph_input())
        }
        # NumPy widens in a fraction of the time of the runtime's Cast.
        self._narrow = {
            name_of(node.outputs[0]): tensor
            for node in block.nodes
            if (tensor := widened_weight(node)) is not None
        }
        self.widened = sum(tensor.size for tensor in self._narrow.values())
        fed = {
            name: onnx.helper.make_tensor_type_proto(
                ir.DataType.FLOAT if name in self._narrow else tensor.dtype, tensor.shape.numpy()
            )
            for name, tensor in (self._stored | self._narrow).items()
        }
        self.session = open_fed(block.proto(fed | {name: types[name] for name in self.given}))

    def run(self, given: Feed, room: Array) -> dict[str, Any]:
        loaded = {name: _load(own) for name, own in self._stored.items() if name not in given}
        room = room if self.widened <= room.size else np.empty(self.widened, np.float32)
        for name, tensor in self._narrow.items():
            loaded[name] = room[: tensor.size].reshape(tensor.shape.numpy())
            np.copyto(loaded[name], mapped(tensor))
            room = room[tensor.size :]
        return self.session.run({**given, **loaded})


def _load(tensor: ir.TensorProtocol) -> Any:
    values, dtype = mapped(tensor) if is_mapped(tensor) else read(tensor), tensor.dtype
    if dtype != ir.DataType.BFLOAT16:
        return values
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(values.view(np.uint16), int(dtype))


def _parse_type(text: str) -> onnx.TypeProto:
    """Turn ONNX Runtime's name of a type into one of any shape."""
    spelled = re.sub(r"tensor\((\w+)\)", r"\1[]", text)
    return onnx.parser.parse_graph(f"typed ({spelled} value) => () {{}}").input[0].type
