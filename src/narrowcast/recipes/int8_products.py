"""Quantize products to int8, with one of three kinds of range for their input, and repairs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import is_op
from narrowcast.graph.weights import Array
from narrowcast.recipes import packing, smoothing
from narrowcast.recipes.base import NEEDS_CALIBRATION, Encoding, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.maths.activations import (
    OUTLIERS,
    SPLIT_CHANNELS,
    allot_copies,
    batch_step,
    copy_layout,
    fixed_levels,
    output_error,
    row_noise,
    spread_over_copies,
    step_noise,
)
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.maths.ranges import Levels
from narrowcast.recipes.maths.rotation import ROTATED, Rotation
from narrowcast.recipes.maths.rounding import Grid, expected_error, round_matrix
from narrowcast.recipes.ops import Op, Product
from narrowcast.recipes.products import corrected_bias, finish_product, multiply_integers
from narrowcast.recipes.static import has_region

Ranges = Literal["fixed", "row", "batch"]
"""A range is fixed by calibration, or found as the model runs: for each row, or for all rows."""
_OPSET = 11
_FEWEST_ROWS = 48
"""A range that is fixed from fewer rows would clip many of those to come."""


@dataclass(frozen=True)
class _Quantized:
    integers: ir.Value
    scale: ir.Value
    zero: ir.Value
    row_scales: ir.Value | None = None


class Int8Product(Recipe):
    precision = "int8"
    family = "int8-products"
    uses_inputs = True

    def __init__(
        self,
        ranges: Ranges,
        *,
        smooth: bool = False,
        outliers: bool = False,
        split: bool = False,
        rotated: bool = False,
        bits: int | None = None,
    ) -> None:
        """`outliers` keeps the widest channels in fp32. `split` gives them several int8 columns
        instead, and `rotated` spreads them over the others: both cost less where outputs are many.
        With `bits`, the file stores the weights in so few."""
        self._ranges, self.spans_batch = ranges, ranges == "batch"
        self._smooth = smooth or outliers or split or rotated
        self._outliers, self._split, self._rotated = outliers, split, rotated
        repairs = {
            "smooth": self._smooth,
            "rows": ranges == "row",
            "outliers": outliers,
            "split": split,
            "rotated": rotated,
        }
        scheme = "int8-fixed" if ranges == "fixed" else "int8-dynamic"
        self.name = "+".join([scheme, *(name for name, on in repairs.items() if on)])
        # Every width prepares its input alike, so that products of several widths share it.
        self._bits, self._input = bits, self.name
        if bits is not None:
            self.name, self.runs_as = f"{self.name}+packed{bits}", self.name
            self.stored_as, self.serves = "int4", frozenset({"size", "seconds"})

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        if (product := op.linear) is None:
            return None
        _, inputs, outputs = product.weight.shape
        if (self._outliers or self._split or self._rotated) and inputs < 4 * OUTLIERS:
            return None
        stats = context.stats(product)
        if stats is None and (self._smooth or self._ranges == "fixed"):
            return NEEDS_CALIBRATION
        if stats is not None and self._ranges == "fixed" and len(stats.example_rows) < _FEWEST_ROWS:
            return "too few calibration rows reach it to fix a range"
        if self._bits and inputs * outputs % 8:
            return None
        if not context.reaches(op, opset := packing.OPSET if self._bits else _OPSET):
            return f"the model cannot be raised to opset {opset}"
        prepares = {f"quantized {self._input}": True}
        if self._smooth:
            prepares[f"{smoothing.ROLE} {self._input}"] = not smoothing.is_free(op, context)
        further = 4 * OUTLIERS * self._outliers + _extra_columns(product) * self._split
        size = (inputs + 4 + further) * outputs + 4 * inputs * self._smooth
        size += 4 * inputs * ROTATED * self._rotated
        if self._bits:
            size += packing.graph_bytes(self._bits) - inputs * outputs * (8 - self._bits) // 8
        weights = {product.weight.name: Encoding(self._key(product), size)}
        return Offer(weights, prepares=prepares, opset=opset)

    def local_error(self, op: Op, context: Context) -> float | None:
        if (product := op.linear) is None or (stats := context.stats(product)) is None:
            return None
        matrix, factor = context.columns(product.weight), self._factor(product, context)
        error = self._error(product, context, self._grid(context), stats, matrix, factor)
        return error * product.gain**2

    def prepare(self, op: Op, context: Context) -> None:
        assert op.linear is not None
        self._encode(op.linear, context)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        product = op.linear
        assert product is not None
        scales, shift, exact, *stored = self._encode(product, context)
        source, factor = editor.values[product.source], self._factor(product, context)
        if self._smooth:
            source = smoothing.smooth(editor, source, factor, self._input)
        quantize = partial(self._quantize, product, editor, context, source)
        x = editor.derive(source, f"quantized {self._input}", quantize)
        editor.move_before(editor.nodes[op.name])
        weight, *_ = planes = editor.shared_constants(self._key(product), stored)
        if self._bits:
            shape = product.weight.shape[1:]
            weight = packing.unpack(editor, context, planes, self._bits, shape, signed=True)
        gain = np.float32(product.gain)
        bias = corrected_bias(product, shift)
        late_bias = None if bias is None else editor.constant(bias, "bias")
        operands = [x.integers, weight, x.scale, editor.constant(scales.numpy() * gain), x.zero]
        if x.row_scales is None and late_bias is not None:
            result = core = multiply_integers(editor, *operands, None, late_bias)
        else:
            result = core = multiply_integers(editor, *operands)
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

    def _quantize(
        self, product: Product, editor: Editor, context: Context, source: ir.Value
    ) -> _Quantized:
        if self._ranges == "row":
            return _by_row(editor, source)
        stats, factor = context.stats(product), self._factor(product, context)
        if (rotation := self._rotation(product, context)) is not None:
            source = _rotate(editor, source, rotation)
        if self._ranges == "batch":
            whole = _by_batch(editor, source)
        else:
            assert stats is not None
            if rotation is not None:
                stats, factor = rotation.stats(stats, factor), np.ones_like(factor)
            # ONNX Runtime would quantize a float op that it finds between a DQ and this Q.
            guarded = editor.add("Sum", source) if _may_follow_dq(context) else source
            whole = _fixed(editor, guarded, fixed_levels(stats, factor))
        copies = self._copies(product, context)
        return whole if copies is None else _with_copies(editor, source, whole, copies)

    def _key(self, product: Product) -> str:
        return f"{product.weight.key}|{self.name}|{product.rows_key if self._smooth else ''}"

    def _rotation(self, product: Product, context: Context) -> Rotation | None:
        if not self._rotated or (stats := context.stats(product)) is None:
            return None
        return context.memo.get(
            ("rotation", product.rows_key),
            lambda: Rotation.of(stats, context.reader_columns(product)),
        )

    def _grid(self, context: Context) -> Grid:
        return Grid.of(self._bits) if self._bits else context.int8_grid

    def _error(
        self,
        product: Product,
        context: Context,
        grid: Grid,
        stats: InputStats,
        matrix: Array,
        factor: Array,
    ) -> float:
        if (rotation := self._rotation(product, context)) is not None:
            stats, matrix = rotation.stats(stats, factor), rotation.weight(matrix, factor)
            factor = np.ones_like(factor)
        copies = self._copies(product, context)
        finer = factor if copies is None else factor / copies
        if self._ranges == "fixed":
            noise = step_noise(stats, np.square(fixed_levels(stats, factor).scale * finer))
        elif self._ranges == "row":
            noise = row_noise(stats, factor)
        else:
            noise = step_noise(stats, batch_step(stats, factor) * finer**2)
        rounding = expected_error(matrix, grid, stats.innovation, factor, copies)
        return output_error(noise, matrix) + rounding

    def _copies(self, product: Product, context: Context) -> Array | None:
        if not self._split or (stats := context.stats(product)) is None:
            return None
        return context.memo.get(
            ("copies", product.rows_key),
            lambda: allot_copies(stats, context.reader_columns(product), _extra_columns(product)),
        )

    def _factor(self, product: Product, context: Context) -> Array:
        if not self._smooth:
            return np.ones(product.weight.shape[1], np.float32)
        error = partial(self._error, product, context, context.int8_grid)
        copies = self._copies(product, context)
        return smoothing.factor_for(
            product, context, self._input, error, outliers=self._outliers, copies=copies
        )

    def _encode(self, product: Product, context: Context) -> Tensors:
        def make() -> list[Array]:
            weight, factor = product.weight, self._factor(product, context)
            calibrator = product if self._smooth else context.calibrator(weight)
            copies, grid = self._copies(product, context), self._grid(context)
            rotation, stats = self._rotation(product, context), context.stats(product)
            if rotation is None or stats is None or context.draft:
                rounded = context.round(weight, grid, calibrator, factor=factor, copies=copies)
            else:
                feedback = rotation.feedback(context.calibration.feedback(product.rows_key), factor)
                matrix, stats = (
                    rotation.weight(weight.matrix(), factor),
                    rotation.stats(stats, factor),
                )
                rounded = round_matrix(matrix, grid, stats=stats, feedback=feedback)
            integers = rounded.integers[0]
            if copies is not None:
                integers = spread_over_copies(integers, copies)
            exact = weight.matrix()[0, factor == 0] if self._outliers else np.zeros(0, np.float32)
            stored = packing.pack(integers, self._bits) if self._bits else [integers]
            return [rounded.scales[0, 0], rounded.shift[0], exact, *stored]

        return context.store(self._key(product), make)


def _extra_columns(product: Product) -> int:
    return 32 if product.weight.shape[1] <= 512 else 64


def _may_follow_dq(context: Context) -> bool:
    def find() -> bool:
        return any(is_op(node, "DequantizeLinear") for _, node in context.network.nodes())

    return has_region(context) or context.memo.get("has DQ", find)


def _rotate(editor: Editor, source: ir.Value, rotation: Rotation) -> ir.Value:
    vectors = editor.constant(rotation.vectors, "rotation")
    along = editor.add("MatMul", source, vectors)
    moved = editor.add("MatMul", along, editor.add("Transpose", vectors))
    return editor.add("Sub", source, moved)


def _fixed(editor: Editor, source: ir.Value, levels: Levels) -> _Quantized:
    scale, zero = editor.scalar(levels.scale), editor.scalar(levels.zero, np.uint8)
    return _Quantized(editor.add("QuantizeLinear", source, scale, zero), scale, zero)


def _by_batch(editor: Editor, source: ir.Value) -> _Quantized:
    return _Quantized(*editor.add_node("DynamicQuantizeLinear", [source], {}, outputs=3).outputs)


def _with_copies(editor: Editor, source: ir.Value, whole: _Quantized, copies: Array) -> _Quantized:
    channels, offsets = copy_layout(copies)
    # Gather is slow on the last axis, so it fetches each channel once and a product repeats it.
    fetched = np.argsort(-copies, kind="stable")[:SPLIT_CHANNELS]
    repeat = (fetched[:, None] == channels).astype(np.float32)
    few = editor.add("Gather", source, editor.constant(fetched, "split"), axis=-1)
    many = editor.add("MatMul", few, editor.constant(repeat))
    shifted = editor.add("Add", many, editor.add("Mul", whole.scale, editor.constant(offsets)))
    extra = editor.add("QuantizeLinear", shifted, whole.scale, whole.zero)
    return replace(whole, integers=editor.add("Concat", whole.integers, extra, axis=-1))


def _by_row(editor: Editor, source: ir.Value) -> _Quantized:
    """Quantize each row by its own peak. The kernel takes one scale, so rows are rescaled."""
    sizes = editor.add("Abs", source)
    if editor.opset >= 18:
        peaks = editor.add("ReduceMax", sizes, editor.ints(-1))
    else:
        peaks = editor.add("ReduceMax", sizes, axes=[-1])
    peaks = editor.add("Max", peaks, editor.scalar(1e-30))
    unit_rows = editor.add("Mul", source, editor.add("Reciprocal", peaks))
    scale, zero = editor.scalar(1 / 127), editor.scalar(128, np.uint8)
    return _Quantized(editor.add("QuantizeLinear", unit_rows, scale, zero), scale, zero, peaks)
