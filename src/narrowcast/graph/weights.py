"""Weights live in one scratch file, so that a candidate model is only a small graph.

ONNX Runtime maps the file, and a weight that many candidates share is written once. A large model's
own weights stay where the user has them, until a candidate needs them.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from narrowcast.files.deadline import check_deadline

Array = NDArray[Any]
INLINE_BYTES = 1024
"""Smaller tensors stay in the graph, where shape inference can read them."""
LARGE_BYTES = 2**31
"""A model with so many bytes of fp32 weights is never whole in memory, nor copied."""
MAPPED_VALUES = 2**16
"""In such a model, a float weight with so many values is read only while it is used."""
_FLOATS = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_ALIGNMENT = 64
_PART_BYTES = 2**22


class Borrowed(ir.ExternalTensor):
    """This weight is not in the weight file. It is read or computed anew for each use."""

    def __init__(self, like: ir.TensorProtocol, folder: Path, load: Callable[[], Array]) -> None:
        place = (like.path, like.offset) if isinstance(like, ir.ExternalTensor) else ("nowhere", 0)
        shape, name = ir.Shape(like.shape.numpy()), like.name or ""
        super().__init__(*place, like.nbytes, like.dtype, shape=shape, name=name, base_dir=folder)
        self.load = load

    def numpy(self) -> Array:
        return self.load()

    def tobytes(self) -> bytes:
        return self.load().tobytes()


class WeightFile:
    def __init__(self, folder: Path, name: str = "weights.bin", *, borrows: bool = False) -> None:
        self.folder, self.borrows = folder, borrows
        self._path = folder / name
        self._path.touch()
        self._lock, self._copying = threading.Lock(), threading.Lock()
        self._copies: dict[Borrowed, ir.TensorProtocol] = {}

    def part(self, key: str) -> "WeightFile":
        """Return the file for one stored form of a weight. A large model's can be dropped."""
        return WeightFile(self.folder, _file_name(key)) if self.borrows else self

    def drop(self, key: str) -> None:
        with suppress(OSError):  # Windows keeps a file that a session has mapped
            (self.folder / _file_name(key)).unlink()

    def adopt(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Return a tensor of the user's file as one that candidates can share."""
        if isinstance(tensor, ir.ExternalTensor) and tensor.base_dir == self.folder:
            return tensor
        if self.borrows and is_mapped(tensor):
            return Borrowed(tensor, self.folder, partial(mapped, tensor))
        return self.add(tensor)

    def own(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Return a tensor that a runtime finds by itself. A borrowed one is copied, once."""
        if not isinstance(tensor, Borrowed):
            return tensor
        with self._copying:
            if tensor not in self._copies:
                self._copies[tensor] = self.add(tensor)
            return self._copies[tensor]

    def add(self, source: Array | ir.TensorProtocol) -> ir.TensorProtocol:
        """Return an equal tensor, which is stored in the weight file if it is large."""
        check_deadline()
        tensor = ir.tensor(source) if isinstance(source, np.ndarray) else source
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        content = tensor.tobytes()
        if isinstance(tensor, ir.ExternalTensor):
            tensor.release()
        if len(content) < INLINE_BYTES:
            # A copy, because a tensor from a parsed model keeps the whole model alive.
            return ir.tensor(np.array(tensor.numpy()), dtype=tensor.dtype)
        with self._lock, self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(content)
        return ir.ExternalTensor(
            self._path.name,
            offset,
            len(content),
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            base_dir=self.folder,
        )


def _file_name(key: str) -> str:
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


def is_mapped(tensor: ir.TensorProtocol | None) -> TypeGuard[ir.ExternalTensor]:
    is_stored = isinstance(tensor, ir.ExternalTensor) and tensor.dtype in _FLOATS
    return is_stored and tensor is not None and tensor.size >= MAPPED_VALUES


def fp32_bytes(tensors: Iterable[ir.TensorProtocol | None]) -> int:
    """Return the size in fp32 of those tensors that can be mapped."""
    return sum(4 * tensor.size for tensor in tensors if is_mapped(tensor))


def are_many(values: int) -> bool:
    """Return whether a model with so many weights is large, however they are stored."""
    return 4 * values >= LARGE_BYTES


def mapped_sizes(models: Iterable[ir.Model]) -> list[int]:
    values = (value for model in models for value in model.graph.initializers.values())
    return [value.const_value.size for value in values if is_mapped(value.const_value)]


def mapped(tensor: ir.ExternalTensor) -> Array:
    """Map a tensor alone, so that its pages leave the process when the array is dropped."""
    check_deadline()
    shape, offset = tensor.shape.numpy(), tensor.offset or 0
    return np.asarray(np.memmap(tensor.path, tensor.dtype.numpy(), "r", offset, shape))


def read(tensor: ir.TensorProtocol) -> Array:
    """Read a tensor's values into an array that takes no memory once it is dropped."""
    if not _is_plain_bytes(tensor):
        return tensor.numpy()
    values = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
    return values.reshape(tensor.shape.numpy())


def read_in_parts(tensor: ir.TensorProtocol) -> Iterator[tuple[slice, Array]]:
    """Read a tensor a few rows at a time, for work that needs no more of it in memory."""
    rows, *others = tensor.shape.numpy()
    row_bytes = tensor.nbytes // rows
    step = _PART_BYTES // row_bytes + 1
    if not _is_plain_bytes(tensor):
        whole = tensor.numpy()
        yield from ((np.s_[at : at + step], whole[at : at + step]) for at in range(0, rows, step))
        return
    for start in range(0, rows, step):
        count = min(step, rows - start) * (tensor.size // rows)
        offset = (tensor.offset or 0) + start * row_bytes
        values = np.fromfile(tensor.path, tensor.dtype.numpy(), count, offset=offset)
        yield slice(start, start + step), values.reshape(-1, *others)


def _is_plain_bytes(tensor: ir.TensorProtocol) -> TypeGuard[ir.ExternalTensor]:
    return type(tensor) is ir.ExternalTensor and tensor.dtype.bitwidth >= 8


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the value's tensor, if it is an initializer that a caller cannot override."""
    if value is None or not value.is_initializer() or value.is_graph_input():
        return None
    return value.const_value


def scalar_of(value: ir.Value | None) -> float | None:
    """Return the number in a one-element constant of rank 0 or 1, and otherwise None."""
    tensor = constant_of(value)
    if tensor is None or tensor.size != 1 or len(tensor.shape) > 1:
        return None
    return float(tensor.numpy().item())
