"""Turns what ONNX Runtime returns into `Pair`s."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast.data.batch import Batch, Outputs
from narrowcast.errors.wording import quoted, shape_text
from narrowcast.graph.signature import LOGITS, ValueInfo
from narrowcast.metrics.base import Array, MismatchError, Pair
from narrowcast.metrics.classes import string_codes
from narrowcast.metrics.selection import Selection


def make_pair(
    tuned: Any, fp32: Any, batch: Batch, selection: Selection, declared: ValueInfo | None
) -> Pair:
    """Raise `MismatchError` for a NaN, an infinity or a shape that fp32 does not have."""
    if difference := _differing_structure(tuned, fp32):
        raise MismatchError(f'output "{selection.name}" has {difference}')
    expected = _by_sample(selection.take(_as_array(fp32)), batch, declared)
    actual = expected
    if tuned is not fp32:
        actual = _by_sample(selection.take(_as_array(tuned)), batch, declared)
    valid = _real_positions(expected.shape, batch, declared)
    if expected.dtype.kind == "f" and not (_is_finite(expected) and _is_finite(actual)):
        finite = np.isfinite(expected)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        sound = np.where(finite, np.isfinite(actual), same)
        if (broken := ~sound if valid is None else ~sound & valid).any():
            first = np.argmax(broken)
            raise MismatchError(
                f'output "{selection.text}" has {_name(actual.flat[first])} where fp32 has '
                f"{_name(expected.flat[first])} ({broken.sum():,} of {broken.size:,} values)"
            )
        valid = finite if valid is None else finite & valid
    if valid is not None:
        actual, expected = np.where(valid, actual, 0), np.where(valid, expected, 0)
    return Pair(actual, expected, batch, valid, declared)


def with_real_steps(batch: Batch, fp32: Outputs) -> Batch:
    """For a model that writes text, the padding that matters is that of its steps."""
    return replace(batch, real_tokens=fp32[LOGITS].any(-1))


def _differing_structure(tuned: Any, fp32: Any) -> str | None:
    """Say how the two values differ in their shapes, lengths or keys, if they do."""
    if (own := _structure(tuned)) != (original := _structure(fp32)):
        return f"{own} where fp32 has {original}"
    if isinstance(fp32, Mapping) and (keys := sorted(tuned.keys() ^ fp32.keys())):
        return f"other keys than fp32, which differ in {quoted(keys)}"
    if isinstance(fp32, list | tuple):
        found = map(_differing_structure, tuned, fp32)
        return next((f"in item {at} {each}" for at, each in enumerate(found) if each), None)
    return None


def _structure(value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        return f"a {'map' if isinstance(value, Mapping) else 'sequence'} of {len(value)}"
    return "no value" if value is None else f"the shape {shape_text(np.shape(value))}"


def _name(number: float) -> str:
    if np.isnan(number):
        return "a NaN"
    return f"{number:.4g}" if np.isfinite(number) else f"{'-' * int(number < 0)}infinity"


def _as_array(value: Any) -> Array:
    """Numbers in one array: a map by its sorted keys, a sequence end to end."""
    if value is None:
        return np.empty(0, np.float32)
    if isinstance(value, Mapping):
        return _as_array(np.array([value[key] for key in sorted(value)]))
    if isinstance(value, list | tuple):
        items = [_as_array(item) for item in value]
        if len({item.shape for item in items}) == 1:
            return np.stack(items)
        return np.concatenate([item.ravel() for item in items] or [np.empty(0, np.float32)])
    array = np.asarray(value)
    if array.dtype.kind in "USO":
        return string_codes(array)
    if array.dtype.kind in "iub" or array.dtype in (np.float32, np.float64):
        return array
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    return array.astype(np.float32)


def _by_sample(array: Array, batch: Batch, declared: ValueInfo | None) -> Array:
    samples = len(batch.samples)
    rows = samples + batch.filler_rows
    if declared is not None and declared.batch_axis and len(declared.shape or ()) == array.ndim:
        array = np.moveaxis(array, declared.batch_axis, 0)
    if rows == 1:
        return array[None]
    if array.ndim and len(array) == rows:
        by_row = array
    elif rows in array.shape:
        by_row = np.moveaxis(array, array.shape.index(rows), 0)
    elif array.ndim and len(array) % rows == 0:  # the batch is folded into another axis
        by_row = array.reshape(rows, len(array) // rows, *array.shape[1:])
    else:  # one result for the whole batch: every sample answers for it
        by_row = np.broadcast_to(array, (rows, *array.shape))
    return by_row[None, :1] if samples == 1 else by_row[:samples]


def _real_positions(
    shape: tuple[int, ...], batch: Batch, declared: ValueInfo | None
) -> Array | None:
    """The padding mask, shaped to broadcast against an output that has a token axis."""
    if batch.real_tokens is None or batch.real_tokens.all():
        return None
    real = batch.real_tokens[: len(batch.real_tokens) - batch.filler_rows].astype(bool)
    lead = 1 if len(batch.samples) == 1 else 0
    dims, (rows, length) = shape[lead:], real.shape
    if len(dims) < 2 or dims[0] != rows:
        return None
    symbols = (declared.shape if declared else None) or []
    if len(symbols) != len(dims):
        symbols = [None] * len(dims)
    # Keys, values and attention maps are [batch, heads, tokens, ...].
    axis = 2 if len(dims) == 4 else 1
    is_fixed_width = len(dims) == 2 and isinstance(symbols[1], int)
    if dims[axis] != length or is_fixed_width:
        return None
    layout = [1] * len(shape)
    layout[lead], layout[lead + axis] = rows, length
    return real.reshape(layout)


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())
