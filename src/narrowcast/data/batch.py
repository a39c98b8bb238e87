"""A batch of samples, which readers of data make and metrics score."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feed = Mapping[str, Any]
Outputs = Mapping[str, Any]


def are_numbers(values: Feed | Outputs) -> bool:
    """Return whether all are arrays of NumPy's own numbers, and none is text or a sequence."""
    return all(isinstance(v, np.ndarray) and v.dtype.kind in "fiub" for v in values.values())


@dataclass(frozen=True)
class Batch:
    """The samples that a model takes together."""

    feed: Feed
    samples: tuple[int, ...]
    """Indexes into the dataset. With one sample, the whole of each output belongs to it; with
    several, axis 0 of each output runs over them."""
    labels: NDArray[Any] | None = None
    """As the outputs are laid out: axis 0 runs over the rows of the feed."""
    real_tokens: NDArray[Any] | None = None
    """[rows, length], False where Narrowcast itself added padding."""
    text_tokens: NDArray[Any] | None = None
    """[samples, length], True in a text or the second of a pair, without special tokens."""
    pad_id: int = 0
    """This token pads the ids."""
    unpadded: Feed | None = None
    """If the feed was brought to fixed shapes, this is what it was before."""
    member: str | None = None
    """In a set of models, the file name of the one that takes this feed."""
    filler_rows: int = 0
    """Rows after the samples that only fill a fixed batch size. They are not scored."""
    late_share: Fraction = Fraction(0)
    """In a stream, this last share of the steps is also scored alone, so that drift shows."""
    group_ids: NDArray[Any] | None = None
    """If the data has a group column, this holds the number of each sample's group."""
