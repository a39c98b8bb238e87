"""Even out the channels between two convolutions, since one range must serve them all.

This is cross-layer equalisation (Nagel et al., 2019). A channel is divided by a factor in the first
filter and multiplied by it in the second, which no op between them can tell.
"""

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import input_at, int_attribute, is_op, sole_reader
from narrowcast.graph.weights import Array, WeightFile, constant_of, read

_SCALE_FREE = ("Relu", "LeakyRelu", "MaxPool", "AveragePool")
_LEAST, _MOST = 0.25, 1e3
"""A quiet channel may only be dead, so it is not amplified much."""


def equalise_channels(editor: Editor, weights: WeightFile) -> int:
    count = 0
    for first in [node for node in editor.nodes.values() if is_op(node, "Conv")]:
        result = first.outputs[0]
        while (between := sole_reader(result, *_SCALE_FREE)) is not None:
            result = between.outputs[0]
        second = sole_reader(result, "Conv")
        if second is None or second.inputs[0] is not result:
            continue
        if (own := _constants(first)) is None or (later := _constants(second)) is None:
            continue
        filters, *bias = own
        groups = int_attribute(second, "group", 1)
        # As [groups, outputs, inputs, window], a channel is a place on the first and third axes.
        readers = later[0].reshape(groups, len(later[0]) // groups, later[0].shape[1], -1)
        factor = _factor(np.column_stack([filters.reshape(len(filters), -1), *bias]), readers)
        for index, values in enumerate(own, 1):
            _store(editor, weights, first, index, (values.T / factor).T)
        scaled = readers * factor.reshape(groups, 1, -1, 1)
        _store(editor, weights, second, 1, scaled.reshape(later[0].shape))
        count += 1
    return count


def _constants(conv: ir.Node) -> list[Array] | None:
    """Return a convolution's filters and its bias, if it has one, unless they are computed."""
    tensors = [constant_of(value) for index in (1, 2) if (value := input_at(conv, index))]
    arrays = [read(t) for t in tensors if t is not None and t.size and t.dtype == ir.DataType.FLOAT]
    return arrays if len(arrays) == len(tensors) else None


def _factor(filters: Array, readers: Array) -> Array:
    """A reader with a scale for each channel, as a depthwise one, can take all the unevenness."""
    sizes = np.linalg.norm(filters, axis=1)
    if readers.shape[2] > 1:
        relative = readers / np.sqrt(np.square(readers).sum((2, 3), keepdims=True) + 1e-30)
        sizes = np.sqrt(sizes / (np.sqrt(np.square(relative).sum((1, 3))).ravel() + 1e-30))
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1
    return np.asarray(np.nan_to_num(sizes / typical, nan=1).clip(_LEAST, _MOST), np.float32)


def _store(editor: Editor, weights: WeightFile, conv: ir.Node, index: int, values: Array) -> None:
    editor.move_before(conv)
    conv.replace_input_with(index, editor.constant(weights.add(np.ascontiguousarray(values))))
