"""Finds the least and greatest value of the arrays that may hold labels or indexes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.binding import LABEL_NAMES
from narrowcast.data.feeds import FeedIndex
from narrowcast.data.summary import ROW_SUMS, Span


def measure_spans(index: FeedIndex) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for feed in index.feeds:
        if any(_is_wanted(name, array.dtype) for name, array in feed.layout.arrays.items()):
            widen_spans(spans, feed.load())
    return spans


def widen_spans(spans: dict[str, Span], arrays: Mapping[str, NDArray[Any]]) -> None:
    for name, array in arrays.items():
        if _is_wanted(name, array.dtype.name) and array.dtype.kind in "biuf" and array.size:
            _widen(spans, name, array)
            if name.casefold() in LABEL_NAMES and array.ndim:
                _widen(spans, name + ROW_SUMS, array.sum(-1))


def _widen(spans: dict[str, Span], name: str, array: NDArray[Any]) -> None:
    ends = [float(array.min()), float(array.max()), *spans.get(name, ())]
    if np.isfinite(ends).all():
        spans[name] = min(ends), max(ends)


def _is_wanted(name: str, dtype: str) -> bool:
    return dtype in ("int32", "int64") or name.casefold() in LABEL_NAMES
