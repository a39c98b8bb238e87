"""The interface of a data format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from narrowcast.data.dataset import Dataset
from narrowcast.data.feeds import FeedDataset, FeedFit, FeedIndex
from narrowcast.data.files import File, Files
from narrowcast.data.grouping import find_group_column
from narrowcast.data.labels import Labels
from narrowcast.data.settings import unread_notes
from narrowcast.data.summary import ColumnInfo, DatasetInfo
from narrowcast.data.text.tokenizer import FileTokenizer
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec


@dataclass(frozen=True)
class Fit:
    """What a dataset amounts to for one model."""

    samples: int
    has_labels: bool
    notes: Sequence[str] = ()
    label_obstacle: str | None = None
    """See `Labels.obstacle`."""
    group_column: str | None = None
    label_column: ColumnInfo | None = None

    @classmethod
    def labelled(
        cls, samples: int, labels: Labels, notes: Sequence[str], group_column: str | None = None
    ) -> Self:
        column = labels.column
        return cls(samples, column is not None, notes, labels.obstacle, group_column, column)


class Format(ABC):
    """A dataset's files, read as far as is possible without a model.

    The API process imports every format, so each imports heavy libraries where it uses them.
    """

    name: ClassVar[str]
    info: DatasetInfo
    tokenizer: FileTokenizer | None = None

    @abstractmethod
    def __init__(self, files: Files) -> None:
        """Validate the files and set `info`."""

    @staticmethod
    @abstractmethod
    def matches(files: Files) -> bool: ...

    @staticmethod
    @abstractmethod
    def fit(info: DatasetInfo, model: ModelInfo, spec: Spec) -> Fit:
        """Raise `DataError` unless such data can feed the model. Reads no file."""

    @abstractmethod
    def open(self, model: ModelInfo, spec: Spec) -> Dataset: ...

    def feeds(self) -> FeedIndex:
        """Return the files of named arrays as they are stored, if the format has such files."""
        return FeedIndex()


class FeedFormat(Format):
    """A format whose samples are complete feeds. A subclass only lists them."""

    def __init__(self, files: Files) -> None:
        self._index = FeedIndex()
        self._index.notes = unread_notes(files, self.list_feeds(files, self._index))
        self.info = self._index.summary(self.name)

    @abstractmethod
    def list_feeds(self, files: Files, index: FeedIndex) -> list[File]:
        """Add the feeds to the index, and return the files that belong to them."""

    @staticmethod
    def fit(info: DatasetInfo, model: ModelInfo, spec: Spec) -> Fit:
        group = find_group_column(info, spec)
        fit = FeedFit(model, info.layouts, group)
        return Fit(info.samples, fit.has_labels, [*info.notes, *fit.notes], group_column=group)

    def open(self, model: ModelInfo, spec: Spec) -> Dataset:
        return FeedDataset(self._index, model, group_column=find_group_column(self.info, spec))

    def feeds(self) -> FeedIndex:
        return self._index
