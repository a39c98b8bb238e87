"""Quantize an LSTM to int8 weights, with activation ranges that are found at each step."""

import numpy as np

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import input_at, int_attribute, is_op
from narrowcast.graph.weights import Array, read
from narrowcast.recipes.base import Encoding, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.ops import Op, Weight, weight_at

_INPUTS = 8


class DynamicLstm(Recipe):
    name = "int8-lstm"
    precision = "int8"
    spans_batch = True

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        if not (weights := _weights(op)):
            return None
        if int_attribute(op.node, "layout"):
            return "the int8 kernel takes only time-major inputs"
        sizes = {w.name: w.tensor.size + 5 * w.shape[0] * w.shape[2] for w in weights}
        return Offer({name: Encoding(f"{name}|{self.name}", size) for name, size in sizes.items()})

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        node = editor.nodes[op.name]
        editor.move_before(node)
        operands = [input_at(node, index) for index in range(_INPUTS)]
        for index, weight in enumerate(_weights(op), start=1):
            key, tensors = f"{weight.name}|{self.name}", self._encode(weight, context)
            operands[index], *further = editor.shared_constants(key, tensors)
            operands += further
        attributes = {name: given for name, given in node.attributes.items() if name != "layout"}
        lowered = editor.add_node(
            "DynamicQuantizeLSTM", operands, attributes, domain=CONTRIB, outputs=len(node.outputs)
        )
        for old, new in zip(node.outputs, lowered.outputs, strict=True):
            if old.name:
                editor.replace(old, new)
        editor.succeed(node, lowered.outputs[0])

    def _encode(self, weight: Weight, context: Context) -> Tensors:
        def make() -> list[Array]:
            rounded = context.round(weight, context.int8_grid, None)
            scales = rounded.scales[:, 0]
            return [rounded.integers, scales, np.zeros(scales.shape, np.int8)]

        return context.store(f"{weight.name}|{self.name}", make)


def _weights(op: Op) -> list[Weight]:
    """Return an LSTM's input and recurrent weights, viewed as [directions, inputs, gates]."""
    found = [weight_at(op.node, index) for index in (1, 2)] if is_op(op.node, "LSTM") else []
    return [_Directions(w.name, w.tensor, 1) for w in found if w] if all(found) else []


class _Directions(Weight):
    @property
    def shape(self) -> tuple[int, int, int]:
        directions, gates, inputs = self.tensor.shape.numpy()
        return directions, inputs, gates

    def matrix(self) -> Array:
        return read(self.tensor).transpose(0, 2, 1)
