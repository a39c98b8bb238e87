"""What the search needs from samples, whatever files they came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

Feed = Mapping[str, Any]


@dataclass(frozen=True)
class Batch:
    """One run of the model."""

    feed: Feed
    samples: tuple[int, ...]
    """Indexes into the dataset. With one sample, the whole of each output belongs to it; with
    several, axis 0 of each output runs over them."""
    labels: NDArray[Any] | None = None
    """As the outputs are laid out: axis 0 runs over the rows of the feed."""
    real_tokens: NDArray[Any] | None = None
    """[rows, length], False where Narrowcast itself added padding."""
    member: str | None = None
    """In a set of models, the file name of the one that takes this feed."""
    filler_rows: int = 0
    """Rows after the samples that only fill a fixed batch size. They are not scored."""


class Dataset(Protocol):
    """Samples fitted to one model's inputs. They are read on demand, not held in memory."""

    @property
    def generated(self) -> bool:
        """True for made-up inputs, which can neither calibrate nor verify."""

    @property
    def has_labels(self) -> bool: ...

    @property
    def notes(self) -> Sequence[str]:
        """Conversions and choices made while reading, for the report."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """What a user would call a sample: its file name, row number or text."""

    def length(self, index: int) -> int:
        """The extent of the axis that varies between samples, which decides the bucket."""

    def member(self, index: int) -> str | None:
        """See `Batch.member`."""

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        """Every sample of `indexes` once. The same arguments always give the same batches."""
