"""Write a product as a convolution of size 1, between Q/DQ pairs.

Without VNNI, OpenVINO's integer product is no faster than its float one, but its convolution is.
"""

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.weights import Array
from narrowcast.recipes.emitters.base import Quantized
from narrowcast.recipes.emitters.qdq import Qdq, dequantize, dequantize_weight
from narrowcast.recipes.ops import FLOAT


class Convolved(Qdq):
    def arrange(self, integers: Array) -> Array:
        return integers.T[:, :, None]

    def multiply(
        self, editor: Editor, x: Quantized, weight: ir.Value, scales: Array, bias: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        assert weight.shape is not None
        outputs, inputs, _ = weight.shape.numpy()

        def flatten() -> tuple[ir.Value, ir.Value]:
            sizes = editor.add("Shape", x.integers)
            leading = editor.add("Slice", sizes, editor.ints(0), editor.ints(-1))
            return editor.add("Reshape", dequantize(editor, x), editor.ints(-1, inputs, 1)), leading

        # Each row is a sample of its own. Along one signal, the rows would need transposing.
        rows, leading = editor.derive(x.integers, "flattened", flatten)
        operands = [rows, dequantize_weight(editor, weight, scales, 0), *([bias] if bias else [])]
        core = editor.add("Conv", *operands, kernel_shape=[1], dtype=FLOAT)
        shape = editor.add("Concat", leading, editor.ints(outputs), axis=0)
        return editor.add("Reshape", core, shape), core
