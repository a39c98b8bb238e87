"""What the search needs from samples, whatever files they came from."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from narrowcast.data.batch import Batch
from narrowcast.data.grouping import Grouping


class Dataset(Protocol):
    """Samples fitted to one model's inputs. They are read on demand, not held in memory."""

    @property
    def generated(self) -> bool:
        """True for made-up inputs, which can neither calibrate nor verify."""

    @property
    def has_labels(self) -> bool: ...

    @property
    def grouping(self) -> Grouping | None:
        """Which samples belong together. Without it, each stands alone."""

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
