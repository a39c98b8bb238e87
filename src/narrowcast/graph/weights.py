"""Weights live in one scratch file, so that a candidate model is only a small graph.

ONNX Runtime maps the file, and a weight that many candidates share is written once.
"""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]
INLINE_BYTES = 1024
"""Smaller tensors stay in the graph, where shape inference can read them."""
_ALIGNMENT = 64
_PART_BYTES = 2**22


class WeightFile:
    def __init__(self, folder: Path, name: str = "weights.bin") -> None:
        self.folder = folder
        self._path = folder / name
        self._path.touch()
        self._lock = threading.Lock()

    def add(self, source: Array | ir.TensorProtocol) -> ir.TensorProtocol:
        """Return an equal tensor, which is stored in the weight file if it is large."""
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


def read(tensor: ir.TensorProtocol) -> Array:
    """Read a tensor's values into an array that, unlike a memory map, is freed when dropped."""
    if not isinstance(tensor, ir.ExternalTensor) or tensor.dtype.bitwidth < 8:
        return tensor.numpy()
    values = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
    return values.reshape(tensor.shape.numpy())


def read_in_parts(tensor: ir.TensorProtocol) -> Iterator[tuple[slice, Array]]:
    """Read a tensor a few rows at a time, for work that needs no more of it in memory."""
    rows, *others = tensor.shape.numpy()
    if not isinstance(tensor, ir.ExternalTensor):
        yield slice(None), tensor.numpy()
        return
    row_bytes = tensor.nbytes // rows
    step = _PART_BYTES // row_bytes + 1
    for start in range(0, rows, step):
        count = min(step, rows - start) * (tensor.size // rows)
        offset = (tensor.offset or 0) + start * row_bytes
        values = np.fromfile(tensor.path, tensor.dtype.numpy(), count, offset=offset)
        yield slice(start, start + step), values.reshape(-1, *others)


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
