"""Recognise embedding tables, where a Gather reads whole rows from a stored matrix."""

import numpy as np

from narrowcast.graph.walk import int_attribute, is_op
from narrowcast.graph.weights import Array
from narrowcast.recipes.context import Context
from narrowcast.recipes.maths.rounding import Grid, expected_error
from narrowcast.recipes.ops import Op, Weight, weight_at

_COMPENSATION_COST = 1.5
"""A tied table's error grows by this factor when it is rounded to suit its product."""


def table_of(op: Op) -> Weight | None:
    if not is_op(op.node, "Gather") or int_attribute(op.node, "axis"):
        return None
    weight = weight_at(op.node, 0)
    plain = weight is not None and weight.output_axis == 0 and len(weight.tensor.shape) == 2
    return weight if plain and op.node.inputs[0] and op.node.inputs[0].is_initializer() else None


def table_error(
    op: Op, table: Weight, grid: Grid, factor: Array | None, context: Context
) -> float | None:
    """Estimate the squared error in one row that is looked up in the table."""
    if op.in_loop:
        return None
    _, width, rows = table.shape
    error = expected_error(context.columns(table), grid, np.ones((1, width)), factor) / rows
    return error * (_COMPENSATION_COST if context.calibrator(table) else 1.0)
