"""Quantize products to int8, with one of three kinds of range for their input."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import is_op
from narrowcast.graph.weights import Array, read
from narrowcast.recipes import packing, smoothing
from narrowcast.recipes.base import NEEDS_CALIBRATION, Encoding, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.emitters import EMITTERS, emitter_of, qdq
from narrowcast.recipes.emitters.base import Quantized
from narrowcast.recipes.maths.activations import (
    batch_step,
    fixed_levels,
    output_error,
    row_noise,
    step_noise,
)
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.maths.ranges import Levels
from narrowcast.recipes.maths.rounding import Grid, blank, expected_error
from narrowcast.recipes.ops import Op, Product
from narrowcast.recipes.products import corrected_bias, finish_product
from narrowcast.recipes.regions import region_of
from narrowcast.recipes.repairs import REPAIRS, Repair

_FEWEST_ROWS = 48
"""A range that is fixed from fewer rows would clip many of those to come."""
_UNIT_ROWS = Levels(1 / 127, 128, np.dtype(np.uint8))


class Int8Product(Recipe):
    """The range is fixed by calibration, or found as the model runs: for each row, or for all."""

    precision = "int8"
    uses_inputs = True

    def __init__(self, ranges: str, *repairs: str) -> None:
        """Last may come an emitter's name, or `packedN` for weights that are stored in N bits."""
        self.name = "+".join([f"int8-{ranges}", *repairs])
        self._is_fixed, self._by_row = ranges == "fixed", "rows" in repairs
        self.spans_batch, self._smooth = not (self._is_fixed or self._by_row), "smooth" in repairs
        self._kind = next((REPAIRS[name] for name in repairs if name in REPAIRS), Repair)
        # Every width prepares its input alike, so that products of several widths share it.
        self._emitter = next((name for name in repairs if name in EMITTERS), None)
        self._input, _, bits = self.name.removesuffix(f"+{self._emitter}").partition("+packed")
        self._bits = int(bits or 0)
        if bits:
            self.runs_as, self.stored_as = self._input, "int4"
            self.serves = frozenset({"size", "seconds"})

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        if (product := op.linear) is None:
            return None
        _, inputs, outputs = product.weight.shape
        if inputs < self._kind.least_inputs or (self._bits and inputs * outputs % 8):
            return None
        if self._emitter and op.is_routed:  # a convolution cannot take no rows
            return None
        stats = context.stats(product)
        if stats is None and (self._smooth or self._is_fixed):
            return NEEDS_CALIBRATION
        if stats is not None and self._is_fixed and len(stats.example_rows) < _FEWEST_ROWS:
            return "too few calibration rows reach it to fix a range"
        opset = packing.OPSET if self._bits else emitter_of(context).opset
        if not context.reaches(op, opset):
            return f"the model cannot be raised to opset {opset}"
        prepares = {f"quantized {self._input}": True}
        if self._smooth:
            prepares[f"{smoothing.ROLE} {self._input}"] = not smoothing.is_free(op, context)
        size = (inputs + 4) * outputs + 4 * inputs * self._smooth
        size += self._repair(product, context).extra_bytes(outputs)
        if self._bits:
            size += packing.graph_bytes(self._bits) - inputs * outputs * (8 - self._bits) // 8
        weights = {product.weight.name: Encoding(self._key(product), size)}
        return Offer(weights, prepares=prepares, opset=opset)

    def local_error(self, op: Op, context: Context) -> float | None:
        if (product := op.linear) is None or (stats := context.stats(product)) is None:
            return None
        matrix, factor = context.columns(product.weight), self.factor(product, context)
        repair = self._repair(product, context)
        return self._error(repair, self._grid(context), stats, matrix, factor) * product.gain**2

    def prepare(self, op: Op, context: Context) -> None:
        assert op.linear is not None
        self._encode(op.linear, context)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        product = op.linear
        assert product is not None
        scales, shift, *stored = self._encode(product, context)
        source, factor = editor.values[product.source], self.factor(product, context)
        if self._smooth:
            source = smoothing.smooth(editor, source, factor, self._input)
        repair, plainly = (
            self._repair(product, context),
            partial(self._quantize, product, editor, context),
        )
        quantize = partial(repair.quantize, editor, source, plainly)
        x = editor.derive(source, f"quantized {self._input}", quantize)
        editor.move_before(editor.nodes[op.name])
        weight, *_ = planes = editor.shared_constants(self._key(product), stored)
        if self._bits:
            shape = product.weight.shape[1:]
            weight = packing.unpack(editor, context, planes, self._bits, shape, signed=True)
        steps, corrected = read(scales) * np.float32(product.gain), corrected_bias(product, shift)
        bias = None if corrected is None else editor.constant(corrected, "bias")
        early = bias if x.row_scales is None else None
        result, core = emitter_of(context, self._emitter).multiply(editor, x, weight, steps, early)
        if x.row_scales is not None:
            result = editor.add("Mul", result, x.row_scales)
            result = result if bias is None else editor.add("Add", result, bias)
        if (rest := repair.rest(editor, product, source, factor)) is not None:
            result = editor.add("Add", result, rest)
        finish_product(op, editor, result, core)

    def _quantize(
        self, product: Product, editor: Editor, context: Context, source: ir.Value
    ) -> Quantized:
        if self._by_row:
            return _by_row(editor, source)
        if not self._is_fixed:
            node = editor.add_node("DynamicQuantizeLinear", [source], {}, outputs=3)
            return Quantized(*node.outputs)
        stats, factor = context.stats(product), self.factor(product, context)
        assert stats is not None
        levels = fixed_levels(*self._repair(product, context).seen_input(stats, factor))
        return qdq.quantize(
            editor, levels, editor.add("Sum", source) if _is_risky(context) else source
        )

    def _key(self, product: Product) -> str:
        return f"{product.weight.key}|{self.name}|{product.rows_key if self._smooth else ''}"

    def _grid(self, context: Context) -> Grid:
        return Grid.of(self._bits) if self._bits else context.int8_grid

    def _repair(self, product: Product, context: Context) -> Repair:
        key = self._kind.__name__, product.rows_key, context.calibration
        return context.memo.get(key, partial(self._kind, product, replace(context, draft=False)))

    def _error(
        self, repair: Repair, grid: Grid, stats: InputStats, matrix: Array, factor: Array
    ) -> float:
        matrix, (stats, factor) = (
            repair.seen_weight(matrix, factor),
            repair.seen_input(stats, factor),
        )
        finer = factor if repair.copies is None else factor / repair.copies
        if self._is_fixed:
            noise = step_noise(stats, np.square(fixed_levels(stats, factor).scale * finer))
        elif self._by_row:
            noise = row_noise(stats, factor)
        else:
            noise = step_noise(stats, batch_step(stats, factor) * finer**2)
        rounding = expected_error(matrix, grid, stats.innovation, factor, repair.copies)
        return output_error(noise, matrix) + rounding

    def factor(self, product: Product, context: Context) -> Array:
        if not self._smooth:
            return np.ones(product.weight.shape[1], np.float32)
        repair = self._repair(product, context)
        error = partial(self._error, repair, context.int8_grid)
        return smoothing.factor_for(
            product,
            context,
            self._input,
            error,
            outliers=repair.mutes_outliers,
            copies=repair.copies,
        )

    def _encode(self, product: Product, context: Context) -> Tensors:
        def make() -> list[Array]:
            weight, grid, repair = (
                product.weight,
                self._grid(context),
                self._repair(product, context),
            )
            if context.draft:
                depth = weight.shape[1] if repair.copies is None else int(repair.copies.sum())
                rounded = blank((1, depth, weight.shape[2]), grid)
            else:
                calibrator = product if self._smooth else context.calibrator(weight)
                rounded = repair.round(weight, grid, calibrator, self.factor(product, context))
            integers = emitter_of(context, self._emitter).arrange(rounded.integers[0])
            stored = packing.pack(integers, self._bits) if self._bits else [integers]
            return [rounded.scales[0, 0], rounded.shift[0], *stored]

        return context.store(self._key(product), make)


def _is_risky(context: Context) -> bool:
    """Return whether the runtime could find a float op between some DQ and a new Q."""

    def has_dq() -> bool:
        return any(is_op(node, "DequantizeLinear") for _, node in context.network.nodes())

    may_follow_dq = bool(region_of(context)) or context.memo.get("has DQ", has_dq)
    return context.target.quantizers.rounds_between and may_follow_dq


def _by_row(editor: Editor, source: ir.Value) -> Quantized:
    """Quantize each row by its own peak. The kernel takes one scale, so rows are rescaled."""
    sizes = editor.add("Abs", source)
    if editor.opset >= 18:
        peaks = editor.add("ReduceMax", sizes, editor.ints(-1))
    else:
        peaks = editor.add("ReduceMax", sizes, axes=[-1])
    peaks = editor.add("Max", peaks, editor.scalar(1e-30))
    unit_rows = editor.add("Mul", source, editor.add("Reciprocal", peaks))
    return replace(qdq.quantize(editor, _UNIT_ROWS, unit_rows), row_scales=peaks)
