"""Write plain Q/DQ pairs around float ops, from which a compiler chooses its own kernels."""

from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.weights import Array, read
from narrowcast.recipes.context import Context
from narrowcast.recipes.emitters.base import BlockWeight, Emitter, Quantized
from narrowcast.recipes.maths.ranges import Levels
from narrowcast.recipes.ops import FLOAT

DEQUANTIZED = "dequantized"
WIDEST_BIAS = 2.0**30
_SIGNED = {4: (ir.DataType.INT4, 0x88), 8: (ir.DataType.INT8, 0x80)}
"""These are each width's type, and the bits of a byte that flip to give it a sign."""


class Qdq(Emitter):
    opset, block_opset, pads_blocks = 13, 21, False

    def multiply(
        self, editor: Editor, x: Quantized, weight: ir.Value, scales: Array, bias: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        rows = editor.derive(x.integers, DEQUANTIZED, partial(dequantize, editor, x))
        core = editor.add("MatMul", rows, dequantize_weight(editor, weight, scales, 1), dtype=FLOAT)
        return core if bias is None else editor.add("Add", core, bias), core

    def multiply_blocks(
        self, editor: Editor, context: Context, source: ir.Value, weight: BlockWeight
    ) -> ir.Value:
        return editor.add(
            "MatMul", source, editor.add("Transpose", _widen(editor, context, weight))
        )

    def look_up(
        self, editor: Editor, context: Context, table: BlockWeight, indexes: ir.Value
    ) -> ir.Value:
        return editor.add("Gather", _widen(editor, context, table), indexes)


def quantize(editor: Editor, levels: Levels, value: ir.Value) -> Quantized:
    scale = editor.scalar(levels.scale)
    zero = editor.scalar(levels.zero, levels.dtype.type)
    integers = editor.add("QuantizeLinear", value, scale, zero, dtype=zero.dtype)
    integers.shape = value.shape
    return Quantized(integers, scale, zero)


def dequantize(editor: Editor, x: Quantized) -> ir.Value:
    wide = editor.add("DequantizeLinear", x.integers, x.scale, x.zero, dtype=FLOAT)
    wide.shape = x.integers.shape
    return wide


def round_trip(editor: Editor, levels: Levels, value: ir.Value) -> ir.Value:
    return dequantize(editor, quantize(editor, levels, value))


def dequantize_weight(editor: Editor, narrow: ir.Value, scales: Array, axis: int) -> ir.Value:
    assert narrow.dtype is not None
    zeros = editor.constant(np.zeros(scales.shape, narrow.dtype.numpy()), "zero")
    steps = editor.constant(scales, "scale")
    return editor.add("DequantizeLinear", narrow, steps, zeros, dtype=FLOAT, axis=axis)


def integer_bias(editor: Editor, bias: Array, units: Array) -> ir.Value:
    """Write a bias in int32, in the units of the sums that it is added to."""
    counts = np.rint(bias / np.maximum(units, 1e-37)).clip(-WIDEST_BIAS, WIDEST_BIAS)
    return dequantize_weight(editor, editor.constant(counts.astype(np.int32)), units, 0)


def _widen(editor: Editor, context: Context, weight: BlockWeight) -> ir.Value:
    """Return a weight as [outputs, inputs]. Signed, it needs no zero points."""
    (dtype, flipped), unsigned = _SIGNED[weight.bits], weight.data.const_value
    assert unsigned is not None

    def with_sign() -> list[Array | ir.TensorProtocol]:
        (_, inputs, outputs), data = weight.weight.shape, read(unsigned) ^ np.uint8(flipped)
        if weight.bits == 8:
            return [data.view(np.int8).reshape(outputs, inputs)]
        return [ir.PackedTensor(data.ravel(), dtype, shape=ir.Shape([outputs, inputs]))]

    def make() -> ir.Value:
        (stored,) = context.store(weight.key, with_sign, "signed")
        signed = editor.constant(stored)
        layout = {"axis": 1, "block_size": weight.block}
        return editor.add_node("DequantizeLinear", [signed, weight.scales], layout).outputs[0]

    return editor.derive(weight.scales, DEQUANTIZED, make)
