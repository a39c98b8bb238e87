"""Fold a batch norm, or a constant per channel, into the convolution before it.

ONNX Runtime does this for an fp32 convolution. After an integer one, the op would end the region.
"""

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import input_at, int_attribute, is_op, other_input, sole_reader
from narrowcast.graph.weights import Array, WeightFile, constant_of, read


def fold_into_convolutions(editor: Editor, weights: WeightFile) -> int:
    count = 0
    for conv in [node for node in editor.nodes.values() if is_op(node, "Conv")]:
        while _fold_next(editor, weights, conv):
            count += 1
    return count


def _fold_next(editor: Editor, weights: WeightFile, conv: ir.Node) -> bool:
    stored, given_bias = conv.inputs[1], input_at(conv, 2)
    filters, bias = constant_of(stored), constant_of(given_bias)
    follower = sole_reader(conv.outputs[0], "BatchNormalization", "Mul", "Add")
    if stored is None or filters is None or follower is None or len(stored.uses()) > 1:
        return False
    if filters.dtype != ir.DataType.FLOAT or (given_bias is not None and bias is None):
        return False
    channels, *window = filters.shape.numpy()
    if (affine := _affine(follower, conv.outputs[0], channels, len(window))) is None:
        return False
    gain, offset = affine
    scaled = read(filters) * gain.reshape(-1, *[1] * len(window))
    shifted = offset + (0 if bias is None else gain * read(bias))
    editor.move_before(conv)
    conv.resize_inputs(3)
    for index, (name, values) in enumerate({"weight": scaled, "bias": shifted}.items(), start=1):
        conv.replace_input_with(
            index, editor.constant(weights.add(values.astype(np.float32)), name)
        )
    assert follower.graph is not None
    editor.replace(follower.outputs[0], conv.outputs[0])
    follower.graph.remove(follower, safe=True)
    return True


def _affine(
    node: ir.Node, source: ir.Value, channels: int, axes: int
) -> tuple[Array, Array] | None:
    """Return a node's per-channel gain and offset, if any. `axes` excludes the batch axis."""
    if node.op_type == "BatchNormalization":
        tensors = [
            t for t in map(constant_of, node.inputs[1:]) if t is not None and t.shape == (channels,)
        ]
        if len(tensors) < 4 or len(node.outputs) > 1 or int_attribute(node, "training_mode"):
            return None
        scale, offset, mean, variance = (read(tensor).astype(np.float64) for tensor in tensors)
        gain = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return gain, offset - mean * gain
    tensor = constant_of(other_input(node, source))
    if tensor is None or len(tensor.shape) > axes + 1:
        return None
    dims = [1] * (axes + 1 - len(tensor.shape)) + list(tensor.shape.numpy())
    if dims[1] not in (1, channels) or dims[1] != tensor.size:
        return None
    values = np.broadcast_to(read(tensor).ravel(), channels)
    if not np.isfinite(values).all():
        return None
    return (values, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), values)
