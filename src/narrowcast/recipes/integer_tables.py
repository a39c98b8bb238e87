"""Look up an 8-bit embedding table, for a target that computes only in integers.

For a 16-bit result, each row is stored at full range and multiplied by its peak when it is read.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import inputs_of
from narrowcast.graph.weights import Array, read
from narrowcast.recipes.base import Form
from narrowcast.recipes.context import Context
from narrowcast.recipes.emitters import integers, qdq
from narrowcast.recipes.emitters.integers import UINT8, UINT16
from narrowcast.recipes.maths.ranges import unsigned_levels
from narrowcast.recipes.ops import FLOAT, Op, Weight
from narrowcast.recipes.tables import table_error


def table_key(table: Weight, form: Form) -> str:
    return f"{table.key}|integer table|{form}"


def look_up_error(op: Op, table: Weight, form: Form, context: Context) -> float | None:
    if form == "int16":
        return table_error(op, table, context.int8_grid, None, context)
    return table.shape[1] * integers.levels_for(read(table.tensor), UINT8).scale ** 2 / 12


def look_up(
    op: Op, table: Weight, form: Form, editor: Editor, context: Context
) -> tuple[ir.Value, ir.Value]:
    """Return the rows, and the result of the Gather that reads them."""
    key, indexes = table_key(table, form), inputs_of(editor.nodes[op.name])[1]
    narrow, span, peaks = context.store(key, partial(_encode, table, form))
    levels = integers.levels_for(read(span), UINT8)
    stored = editor.once(key, partial(integers.stored, editor, narrow, levels))
    core = editor.add("Gather", stored, indexes, dtype=FLOAT)
    rows = qdq.round_trip(editor, levels, core)
    if form == "int8":
        return rows, core
    wide = qdq.round_trip(editor, integers.levels_for(read(span), UINT16), rows)
    factor = integers.moved(
        editor, "Gather", integers.constant(editor, read(peaks), UINT16), indexes
    )
    most = float(read(peaks).max())  # calibration has met only some of the rows
    return integers.multiplied(editor, wide, factor, unsigned_levels(-most, most, UINT16)), core


def _encode(table: Weight, form: Form) -> list[Array]:
    """Return the integers, the range that they stand for, and each row's peak."""
    rows = read(table.tensor)
    peaks = np.abs(rows).max(1, keepdims=True)
    peak_levels = integers.levels_for(peaks, UINT16)
    peaks = np.maximum(peak_levels.round(peaks), np.float32(peak_levels.scale))
    rows = rows / peaks if form == "int16" else rows
    return [
        integers.levels_for(rows, UINT8).stored(rows),
        np.array([rows.min(), rows.max()]),
        peaks,
    ]
