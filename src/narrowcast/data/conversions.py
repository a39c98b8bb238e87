"""Which arrays may feed which inputs, and the safe conversions between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import Dim, ValueInfo

_CHANNEL_COUNTS = (1, 3, 4)


def check_dtype(wanted: ValueInfo, found: str, rank: int) -> None:
    """Refuse a conversion that would guess at what the values mean."""
    if wanted.dtype in (found, None):
        return
    remedy = None
    if "string" in (found, wanted.dtype) or "complex" in found:
        remedy = "text needs the model's tokenizer" if found == "string" else "convert it"
    elif "float" in found and not wanted.is_float:
        remedy = "convert it yourself, since rounding would change the values"
    elif found == "uint8" and wanted.is_float and rank >= 3:
        remedy = "it looks like raw pixels; scale and normalise them, or give the image files"
    if remedy:
        raise DataError(
            f'input "{wanted.name}" wants {wanted.dtype} but the data is {found}: {remedy}'
        )


def convert(array: NDArray[Any], wanted: ValueInfo) -> NDArray[Any]:
    """An aligned, contiguous copy in the input's type. Raises if a value does not survive."""
    if wanted.dtype == "string":
        text = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
        return np.array(text, object)
    with np.errstate(over="ignore", invalid="ignore"):
        result = np.array(array, numpy_dtype(wanted.dtype or array.dtype.name), order="C")
    if not np.can_cast(array.dtype, result.dtype):
        lost = np.isinf(result) & ~np.isinf(array) if wanted.is_float else result != array
        if lost.any():
            raise DataError(
                f'input "{wanted.name}" wants {wanted.dtype}, which cannot hold the data\'s '
                f"value {array[lost].flat[0]}: correct the data"
            )
    return result


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name, object))
    return np.dtype(name)


def fits(wanted: Sequence[Dim], found: Sequence[int]) -> bool:
    same_rank = len(wanted) == len(found)
    return same_rank and all(
        not isinstance(dim, int) or dim == size for dim, size in zip(wanted, found, strict=True)
    )


def missing_unit_axis(wanted: Sequence[Dim], found: Sequence[int]) -> int | None:
    """Where an axis that the model fixes at 1, such as a grey channel, makes `found` fit."""
    for axis, dim in enumerate(wanted):
        if dim == 1 and fits(wanted, [*found[:axis], 1, *found[axis:]]):
            return axis
    return None


def shape_error(wanted: ValueInfo, found: Sequence[int], *, stacked: bool) -> DataError:
    dims: list[Dim] = list(wanted.shape or [])
    if stacked and dims:
        dims[0] = None
    remedy = "reshape the data, or check that it belongs to this model"
    if len(found) == len(dims) >= 4:
        if found[-1] in _CHANNEL_COUNTS and fits(dims, [found[0], found[-1], *found[1:-1]]):
            remedy = "it looks channels-last; move the last axis to position 1"
        elif found[1] in _CHANNEL_COUNTS and fits(dims, [found[0], *found[2:], found[1]]):
            remedy = "it looks channels-first; move axis 1 to the end"
    elif not stacked and dims and fits(dims, found[1:]):
        remedy = "it has an extra first axis; if that is a stream's steps, name the state as OUT=IN"
    elif stacked and dims and fits(dims[1:], found):
        remedy = "it looks like one sample; stack many along axis 0"
    elif stacked and len(found) == len(dims) == 2 and fits(dims, found[::-1]):
        remedy = "it looks transposed; samples go along axis 0"
    return DataError(
        f'input "{wanted.name}" wants {shape_text(wanted.shape)} but the data is '
        f"{shape_text(found)}: {remedy}"
    )
