"""int8 products whose activations get their range at run time, with optional repairs."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import CONTRIB, Editor
from narrowcast.graph.weights import Array
from narrowcast.recipes import smoothing
from narrowcast.recipes.base import NEEDS_CALIBRATION, Encoding, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.maths.activations import OUTLIERS, batch_noise, output_error, row_noise
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.maths.rounding import expected_error
from narrowcast.recipes.ops import Op, Product
from narrowcast.recipes.products import corrected_bias, finish_product

_OPSET = 11


@dataclass(frozen=True)
class _Quantized:
    integers: ir.Value
    scale: ir.Value
    zero: ir.Value
    row_scales: ir.Value | None = None


class Dynamic(Recipe):
    precision = "int8"
    targets = ("cpu",)
    uses_inputs = True

    def __init__(self, *, smooth: bool = False, rows: bool = False, outliers: bool = False) -> None:
        """`rows`: a range for each row. `outliers`: the widest channels stay in fp32."""
        self._smooth, self._rows, self._outliers = smooth or outliers, rows, outliers
        repairs = {"smooth": self._smooth, "rows": rows, "outliers": outliers}
        self.name = "+".join(["int8-dynamic", *(name for name, on in repairs.items() if on)])

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        if (product := op.linear) is None:
            return None
        _, inputs, outputs = product.weight.shape
        if self._outliers and inputs < 4 * OUTLIERS:
            return None
        if self._smooth and context.stats(product) is None:
            return NEEDS_CALIBRATION
        if not context.reaches(op, _OPSET):
            return f"the model cannot be raised to opset {_OPSET}"
        prepares = {f"quantized {self.name}": True}
        if self._smooth:
            prepares[f"{smoothing.ROLE} {self.name}"] = not smoothing.is_free(op, context)
        size = (inputs + 4 + 4 * OUTLIERS * self._outliers) * outputs + 4 * inputs * self._smooth
        weights = {product.weight.name: Encoding(self._key(product), size)}
        return Offer(weights, prepares=prepares, opset=_OPSET)

    def local_error(self, op: Op, context: Context) -> float | None:
        if (product := op.linear) is None or (stats := context.stats(product)) is None:
            return None
        matrix, factor = context.columns(product.weight), self._factor(product, context)
        return self._error(context, stats, matrix, factor) * product.gain**2

    def prepare(self, op: Op, context: Context) -> None:
        assert op.linear is not None
        self._encode(op.linear, context)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        product = op.linear
        assert product is not None
        integers, scales, shift, exact = self._encode(product, context)
        source, factor = editor.values[product.source], self._factor(product, context)
        if self._smooth:
            source = smoothing.smooth(editor, source, factor, self.name)
        quantize = partial(_by_row if self._rows else _whole, editor, source)
        x = editor.derive(source, f"quantized {self.name}", quantize)
        editor.move_before(editor.nodes[op.name])
        weight = editor.once(self._key(product), lambda: editor.constant(integers, "int8"))
        gain = np.float32(product.gain)
        bias = corrected_bias(product, shift)
        late_bias = None if bias is None else editor.constant(bias, "bias")
        operands = [x.integers, weight, x.scale, editor.constant(scales.numpy() * gain), x.zero]
        if x.row_scales is None and late_bias is not None:
            result = core = _multiply(editor, *operands, None, late_bias)
        else:
            result = core = _multiply(editor, *operands)
            if x.row_scales is not None:
                result = editor.add("Mul", result, x.row_scales)
            if late_bias is not None:
                result = editor.add("Add", result, late_bias)
        if self._outliers:
            channels = editor.constant(np.flatnonzero(factor == 0), "outliers")
            wide = editor.add("Gather", source, channels, axis=-1)
            kept = editor.constant(exact.numpy() * gain / np.float32(smoothing.MUTED))
            result = editor.add("Add", result, editor.add("MatMul", wide, kept))
        finish_product(op, editor, result, core)

    def _key(self, product: Product) -> str:
        return f"{product.weight.key}|{self.name}|{product.source if self._smooth else ''}"

    def _error(self, context: Context, stats: InputStats, matrix: Array, factor: Array) -> float:
        noise = (row_noise if self._rows else batch_noise)(stats, factor)
        rounding = expected_error(matrix, context.int8_grid, stats.innovation, factor)
        return output_error(noise, matrix) + rounding

    def _factor(self, product: Product, context: Context) -> Array:
        if not self._smooth:
            return np.ones(product.weight.shape[1], np.float32)
        error = partial(self._error, context)
        return smoothing.factor_for(product, context, self.name, error, outliers=self._outliers)

    def _encode(self, product: Product, context: Context) -> Tensors:
        def make() -> list[Array]:
            weight, factor = product.weight, self._factor(product, context)
            calibrator = product if self._smooth else context.calibrator(weight)
            rounded = context.round(weight, context.int8_grid, calibrator, factor=factor)
            exact = weight.matrix()[0, factor == 0] if self._outliers else np.zeros(0, np.float32)
            return [rounded.integers[0], rounded.scales[0, 0], rounded.shift[0], exact]

        return context.store(self._key(product), make)


def _multiply(editor: Editor, *operands: ir.Value | None) -> ir.Value:
    return editor.add("MatMulIntegerToFloat", *operands, domain=CONTRIB, dtype=ir.DataType.FLOAT)


def _whole(editor: Editor, source: ir.Value) -> _Quantized:
    return _Quantized(*editor.add_node("DynamicQuantizeLinear", [source], {}, outputs=3).outputs)


def _by_row(editor: Editor, source: ir.Value) -> _Quantized:
    """The kernel takes one scale, so rows are normalised before it and scaled back after it."""
    sizes = editor.add("Abs", source)
    if editor.opset >= 18:
        peaks = editor.add("ReduceMax", sizes, editor.ints(-1))
    else:
        peaks = editor.add("ReduceMax", sizes, axes=[-1])
    peaks = editor.add("Max", peaks, editor.scalar(1e-30))
    unit_rows = editor.add("Mul", source, editor.add("Reciprocal", peaks))
    scale, zero = editor.scalar(1 / 127), editor.scalar(128, np.uint8)
    return _Quantized(editor.add("QuantizeLinear", unit_rows, scale, zero), scale, zero, peaks)
