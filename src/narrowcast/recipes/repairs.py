"""Rewrite a product exactly, so that its input is easier to round. Each follows smoothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.weights import Array
from narrowcast.recipes.context import Context
from narrowcast.recipes.emitters.base import Quantized
from narrowcast.recipes.maths.activations import (
    OUTLIERS,
    SPLIT_CHANNELS,
    allot_copies,
    copy_layout,
    spread_over_copies,
)
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.maths.rotation import ROTATED, Rotation
from narrowcast.recipes.maths.rounding import Grid, Rounded, round_matrix
from narrowcast.recipes.ops import Product, Weight
from narrowcast.recipes.smoothing import MUTED

Quantize = Callable[[ir.Value], Quantized]


@dataclass
class Repair:
    """This one changes nothing. One repair serves all products that read the same rows."""

    rows: Product
    context: Context
    least_inputs: ClassVar[int] = 0
    mutes_outliers: ClassVar[bool] = False

    @property
    def copies(self) -> Array | None:
        """Return how many columns each input channel gets, if any gets several."""
        return None

    def extra_bytes(self, outputs: int) -> int:
        return 0

    def seen_input(self, stats: InputStats, factor: Array) -> tuple[InputStats, Array]:
        """Return the input's statistics and smoothing factor, as the quantizer sees them."""
        return stats, factor

    def seen_weight(self, matrix: Array, factor: Array) -> Array:
        return matrix

    def round(self, weight: Weight, grid: Grid, by: Product | None, factor: Array) -> Rounded:
        return self.context.round(weight, grid, by, factor=factor, copies=self.copies)

    def quantize(self, editor: Editor, source: ir.Value, plainly: Quantize) -> Quantized:
        return plainly(source)

    def rest(
        self, editor: Editor, product: Product, source: ir.Value, factor: Array
    ) -> ir.Value | None:
        """Return the part of the result that the integer product leaves out, if any."""
        return None

    @property
    def _inputs(self) -> int:
        return self.rows.weight.shape[1]

    def _evidence(self) -> tuple[InputStats, list[Array]]:
        stats = self.context.stats(self.rows)
        assert stats is not None
        return stats, self.context.reader_columns(self.rows)


class Outliers(Repair):
    """Keep the widest channels in fp32 (LLM.int8, Dettmers et al., 2022)."""

    least_inputs, mutes_outliers = 4 * OUTLIERS, True

    def extra_bytes(self, outputs: int) -> int:
        return 4 * OUTLIERS * outputs

    def rest(self, editor: Editor, product: Product, source: ir.Value, factor: Array) -> ir.Value:
        def exact() -> list[Array]:
            return [product.weight.matrix()[0, factor == 0] * np.float32(product.gain / MUTED)]

        channels = np.flatnonzero(factor == 0)
        (kept,) = self.context.store(f"{product.weight.key}|{product.gain}|{channels}", exact)
        wide = editor.add("Gather", source, editor.constant(channels, "outliers"), axis=-1)
        return editor.add("MatMul", wide, editor.constant(kept))


class Split(Repair):
    """Give the hardest channels several columns, which are rounded at staggered offsets."""

    least_inputs = 4 * OUTLIERS

    @cached_property
    def copies(self) -> Array:
        return allot_copies(*self._evidence(), self._columns)

    def extra_bytes(self, outputs: int) -> int:
        return self._columns * outputs

    def round(self, weight: Weight, grid: Grid, by: Product | None, factor: Array) -> Rounded:
        rounded = super().round(weight, grid, by, factor)
        return replace(rounded, integers=spread_over_copies(rounded.integers[0], self.copies)[None])

    def quantize(self, editor: Editor, source: ir.Value, plainly: Quantize) -> Quantized:
        whole, (channels, offsets) = plainly(source), copy_layout(self.copies)
        # Gather is slow on the last axis, so it fetches each channel once and a product repeats it.
        fetched = np.argsort(-self.copies, kind="stable")[:SPLIT_CHANNELS]
        repeat = (fetched[:, None] == channels).astype(np.float32)
        few = editor.add("Gather", source, editor.constant(fetched, "split"), axis=-1)
        many = editor.add("MatMul", few, editor.constant(repeat))
        shifted = editor.add("Add", many, editor.add("Mul", whole.scale, editor.constant(offsets)))
        extra = editor.add("QuantizeLinear", shifted, whole.scale, whole.zero)
        return replace(whole, integers=editor.add("Concat", whole.integers, extra, axis=-1))

    @property
    def _columns(self) -> int:
        return 32 if self._inputs <= 512 else 64


class Rotated(Repair):
    """Spread the hardest channels over all others (after QuaRot, Ashkboos et al., 2024)."""

    least_inputs = 4 * OUTLIERS

    def extra_bytes(self, outputs: int) -> int:
        return 4 * self._inputs * ROTATED

    def seen_input(self, stats: InputStats, factor: Array) -> tuple[InputStats, Array]:
        return self._rotation.stats(stats, factor), np.ones_like(factor)

    def seen_weight(self, matrix: Array, factor: Array) -> Array:
        return self._rotation.weight(matrix, factor)

    def round(self, weight: Weight, grid: Grid, by: Product | None, factor: Array) -> Rounded:
        feedback = self.context.calibration.feedback(self.rows.rows_key)
        return round_matrix(
            self.seen_weight(weight.matrix(), factor),
            grid,
            stats=self.seen_input(self._evidence()[0], factor)[0],
            feedback=self._rotation.feedback(feedback, factor),
        )

    def quantize(self, editor: Editor, source: ir.Value, plainly: Quantize) -> Quantized:
        vectors = editor.constant(self._rotation.vectors, "rotation")
        along = editor.add("MatMul", source, vectors)
        moved = editor.add("MatMul", along, editor.add("Transpose", vectors))
        return plainly(editor.add("Sub", source, moved))

    @cached_property
    def _rotation(self) -> Rotation:
        return Rotation.of(*self._evidence())


REPAIRS: dict[str, type[Repair]] = {"outliers": Outliers, "split": Split, "rotated": Rotated}
