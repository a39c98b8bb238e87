"""Store integers in fewer bits than the kernel takes, and unpack them as the model loads.

ONNX Runtime folds the unpacking into a constant, so it costs no time in a run. Each power of two
in the width is a *plane* of its own: 6 bits are a plane of 4 and a plane of 2.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.weights import Array
from narrowcast.recipes.context import Context

OPSET = 14
"""Add takes bytes from this opset on."""
_NODE_BYTES = 150
_EIGHTHS = (2, 2, 2)
"""The values lie along these axes and one more, so that every plane unpacks by broadcasting."""


def pack(integers: Array, bits: int) -> list[Array]:
    """Return the planes of signed integers, whose number must divide by 8."""
    unsigned = (integers + np.int8(2 ** (bits - 1))).view(np.uint8).reshape(*_EIGHTHS, -1)
    planes = []
    for width, below, places in _planes(bits):
        fields = (unsigned >> below) % 2**width << places
        axes = tuple(axis for axis, length in enumerate(places.shape) if length > 1)
        planes.append(fields.sum(axes, np.uint8, keepdims=True))
    return planes


def unpack(
    editor: Editor,
    context: Context,
    planes: Sequence[ir.Value],
    bits: int,
    shape: Sequence[int],
    *,
    signed: bool,
) -> ir.Value:
    """Return the integers as int8, or else as uint8 around 128."""

    def shift(value: ir.Value, direction: str, by: Array | int) -> ir.Value:
        places = editor.once(("shift", str(by)), lambda: editor.constant(np.array(by, np.uint8)))
        return editor.add("BitShift", value, places, direction=direction)

    def field(plane: ir.Value, width: int, below: int, places: Array) -> ir.Value:
        if not below:
            return shift(shift(plane, "LEFT", 8 - width - places), "RIGHT", 8 - width)
        on_top = shift(shift(plane, "RIGHT", places), "LEFT", 8 - width)
        return shift(on_top, "RIGHT", 8 - width - below)

    def make() -> ir.Value:
        terms = [field(p, *layout) for p, layout in zip(planes, _planes(bits), strict=True)]
        dtype = ir.DataType.INT8 if signed else ir.DataType.UINT8
        # Wider sums take more memory while the model loads, so they are only for older releases.
        sums = ir.DataType.INT32 if context.lacks("Add-14 from uint8") else dtype
        if sums != ir.DataType.UINT8:
            terms = [editor.cast(term, sums) for term in terms]
        offset = editor.scalar(128 * (not signed) - 2 ** (bits - 1), sums.numpy().type)
        total = reduce(partial(editor.add, "Add"), [*terms, offset])
        total = total if sums == dtype else editor.cast(total, dtype)
        return editor.add("Reshape", total, editor.ints(*shape))

    return editor.derive(planes[0], "unpacked", make)


def graph_bytes(bits: int) -> int:
    """Estimate what the nodes that unpack one weight add to the file."""
    return _NODE_BYTES * (4 * bits.bit_count() + 1)


def _planes(bits: int) -> Iterator[tuple[int, int, Array]]:
    """Yield each plane's width, the bits below it, and the place of each value in its bytes."""
    below = 0
    for width in (width for width in (4, 2, 1) if bits & width):
        shape = [*_EIGHTHS[: int(math.log2(8 // width))], 1, 1, 1][:4]
        yield width, below, np.arange(0, 8, width, dtype=np.uint8).reshape(shape)
        below += width
