"""A batch of samples, which readers of data make and metrics score."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the client imports this module, and starts without NumPy
    from numpy.typing import NDArray

TOKENS = "input_ids"
"""The input that holds a language model's token ids."""
LOGITS, TEXT = "logits", "text"
"""The outputs of a workload that writes text: scores as [rows, steps, vocabulary], with zeros
after each row's last step, and a string for each row. A probe gives no text."""
Feed = Mapping[str, Any]
Outputs = Mapping[str, Any]


@dataclass(frozen=True)
class Batch:
    """The samples that a model takes together."""

    feed: Feed
    samples: tuple[int, ...]
    """Indexes into the dataset. With one sample, the whole of each output belongs to it; with
    several, axis 0 of each output runs over them."""
    labels: "NDArray[Any] | None" = None
    """As the outputs are laid out: axis 0 runs over the rows of the feed."""
    real_tokens: "NDArray[Any] | None" = None
    """[rows, length], False where Narrowcast itself added padding."""
    member: str | None = None
    """In a set of models, the file name of the one that takes this feed."""
    filler_rows: int = 0
    """Rows after the samples that only fill a fixed batch size. They are not scored."""
    late_share: Fraction = Fraction(0)
    """In a stream, this last share of the steps is also scored alone, so that drift shows."""
    group_ids: "NDArray[Any] | None" = None
    """If the data has a group column, this holds the number of each sample's group."""
