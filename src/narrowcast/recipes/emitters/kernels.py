"""Name ONNX Runtime's own kernels. From Q/DQ pairs it would fuse a product and its bias in fp32."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.weights import Array
from narrowcast.recipes.context import Context
from narrowcast.recipes.emitters import plain_blocks
from narrowcast.recipes.emitters.base import BlockWeight, Emitter, Quantized
from narrowcast.recipes.ops import FLOAT

_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy_level


class Kernels(Emitter):
    def multiply(
        self, editor: Editor, x: Quantized, weight: ir.Value, scales: Array, bias: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        operands: list[ir.Value | None] = [x.integers, weight, x.scale, editor.constant(scales)]
        operands += [x.zero] if bias is None else [x.zero, None, bias]
        result = editor.add("MatMulIntegerToFloat", *operands, domain=CONTRIB, dtype=FLOAT)
        return result, result

    def multiply_blocks(
        self, editor: Editor, context: Context, source: ir.Value, weight: BlockWeight
    ) -> ir.Value:
        if self.lacks_blocks(weight.bits, context):
            return editor.add("MatMul", source, plain_blocks.widen(editor, weight))
        _, inputs, outputs = weight.weight.shape
        level = _INT8_ARITHMETIC * context.target.quantizers.quantizes_block_inputs
        layout = {"K": inputs, "N": outputs, "bits": weight.bits, "block_size": weight.block}
        operands, attributes = [source, weight.data, weight.scales], {"accuracy_level": level}
        if level and weight.bits == 4:
            # Without zero points, Arm's kernel rounds activations by row instead of by block.
            count = outputs * math.ceil(math.ceil(inputs / weight.block) / 2)
            operands.append(
                editor.derive(weight.data, "zeros", partial(_middles, editor, 4, count))
            )
        node = editor.add_node("MatMulNBits", operands, layout | attributes, domain=CONTRIB)
        return node.outputs[0]

    def look_up(
        self, editor: Editor, context: Context, table: BlockWeight, indexes: ir.Value
    ) -> ir.Value:
        if context.lacks("GatherBlockQuantized with bits"):
            return plain_blocks.look_up(editor, table, indexes)
        (_, width, count), bits, scales = table.weight.shape, table.bits, table.scales
        # WebGPU refuses zero points that end in half a byte, so each block then counts as two.
        block = table.block // 2 if width // table.block * bits % 8 else table.block

        def halve_blocks() -> ir.Value:
            twice = editor.constant(np.arange(width // block) // 2)
            return editor.add("Gather", table.scales, twice, axis=1)

        def operands() -> list[ir.Value]:
            # Older CUDA kernels take a missing zero point for 0 (onnxruntime#31692).
            zeros = _middles(editor, bits, count, width // block * bits // 8)
            return [editor.add("Reshape", table.data, editor.ints(count, -1)), zeros]

        rows, zeros = editor.derive(table.data, "rows", operands)
        if block != table.block:
            scales = editor.derive(scales, "halved", halve_blocks)
        layout = {"bits": bits, "block_size": block, "quantize_axis": 1}
        inputs = [rows, indexes, scales, zeros]
        return editor.add_node("GatherBlockQuantized", inputs, layout, domain=CONTRIB).outputs[0]

    def lacks_blocks(self, bits: int, context: Context) -> str | None:
        return context.lacks(f"MatMulNBits with bits={bits}")


def _middles(editor: Editor, bits: int, *shape: int) -> ir.Value:
    """Return bytes of zero points that lie in the middle of the range."""
    middle = editor.scalar(0x88 if bits == 4 else 0x80, np.uint8)
    return editor.add("Expand", middle, editor.ints(*shape))
