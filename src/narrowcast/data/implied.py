"""Inputs of exported language models that follow from the token ids."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Feed
from narrowcast.data.conversions import numpy_dtype
from narrowcast.graph.signature import TOKENS, ValueInfo

MASK = "attention_mask"
_CACHE = re.compile(r"past(_key_values|_key|_value|_kv)?([._]|$)")


def is_cache(value: ValueInfo) -> bool:
    """A key/value cache whose length is free, so that it can be empty."""
    return bool(_CACHE.match(value.name)) and _length_axis(value) is not None


def is_implied(value: ValueInfo) -> bool:
    return is_cache(value) or value.name in ("position_ids", "use_cache_branch")


def implied_inputs(inputs: Sequence[ValueInfo], feed: Feed) -> dict[str, NDArray[Any]]:
    """What a first step of generation would feed: no past, and positions from zero."""
    if not inputs:
        return {}
    ids = feed[TOKENS]
    rows = len(ids) if ids.ndim > 1 else 1
    made = {}
    for value in inputs:
        if is_cache(value):
            shape = [dim if isinstance(dim, int) else rows for dim in value.shape or ()]
            shape[_length_axis(value) or 0] = 0
            array = np.zeros(shape)
        elif value.name == "position_ids":
            array = _positions(ids, feed.get(MASK))
        else:
            array = np.zeros([1] * len(value.shape or ()))
        made[value.name] = array.astype(numpy_dtype(value.dtype or "float32"), order="C")
    return made


def _positions(ids: NDArray[Any], mask: NDArray[Any] | None) -> NDArray[Any]:
    if mask is None or mask.ndim != ids.ndim:
        mask = np.ones(ids.shape, np.int64)
    positions = np.maximum(np.cumsum(mask != 0, axis=-1) - 1, 0)
    return np.asarray(positions[..., mask.shape[-1] - ids.shape[-1] :])


def _length_axis(value: ValueInfo) -> int | None:
    """The one free axis apart from the batch."""
    free = [axis for axis, dim in enumerate(value.shape or ()) if not isinstance(dim, int)]
    beside_batch = [axis for axis in free if axis != value.batch_axis]
    return beside_batch[-1] if beside_batch and len(free) <= 2 else None
