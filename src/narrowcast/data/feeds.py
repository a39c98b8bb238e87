"""Samples that are each one complete feed, and are never re-batched."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Batch
from narrowcast.data.batching import member_name, unfed_notes
from narrowcast.data.binding import Binding, bind_best, find_label, free_extents
from narrowcast.data.grouping import read_grouping
from narrowcast.data.summary import DatasetInfo, Layout
from narrowcast.errors import DataError
from narrowcast.graph.signature import ModelInfo

MOST_LAYOUTS = 256
"""Kept in a summary. The others are checked when the data is opened."""


@dataclass(frozen=True, slots=True)
class StoredFeed:
    name: str
    layout: Layout
    """Shared by all feeds of one folder that have the same arrays."""
    load: Callable[[], dict[str, NDArray[Any]]]


class FeedIndex:
    """The feeds of a dataset, and their distinct layouts."""

    def __init__(self) -> None:
        self.feeds: list[StoredFeed] = []
        self.notes: list[str] = []
        self._layouts: dict[object, Layout] = {}

    def add(self, layout: Layout, load: Callable[[], dict[str, NDArray[Any]]]) -> None:
        key = layout.file.rpartition("/")[0], tuple(layout.arrays.items())
        self.feeds.append(StoredFeed(layout.file, self._layouts.setdefault(key, layout), load))

    @property
    def layouts(self) -> list[Layout]:
        return list(self._layouts.values())

    def summary(self, format_name: str) -> DatasetInfo:
        return DatasetInfo(
            format=format_name,
            samples=len(self.feeds),
            has_labels=all(find_label(list(layout.arrays)) for layout in self.layouts),
            layouts=self.layouts[:MOST_LAYOUTS],
            notes=self.notes,
        )


class FeedFit:
    """How feeds of these layouts go to a model. Raises `DataError` if one cannot."""

    def __init__(
        self, model: ModelInfo, layouts: Sequence[Layout], group_column: str | None = None
    ) -> None:
        self.bindings = {
            each.file: bind_best(model, each, stacked=False, group_column=group_column)
            for each in layouts
        }
        labelled = {fits[0].label is not None: file for file, fits in self.bindings.items()}
        if len(labelled) > 1:
            raise DataError(
                f"{labelled[True]} has a label but {labelled[False]} has none: "
                "label every sample, or none"
            )
        self.has_labels = True in labelled
        every = [binding for fits in self.bindings.values() for binding in fits]
        self.notes = list(dict.fromkeys(note for binding in every for note in binding.notes))
        if len(layouts) != MOST_LAYOUTS:
            self.notes += unfed_notes(model, (binding.member.name for binding in every))


class FeedDataset:
    generated = False

    def __init__(
        self,
        index: FeedIndex,
        model: ModelInfo,
        *,
        notes: Sequence[str] | None = None,
        group_column: str | None = None,
    ) -> None:
        fit = FeedFit(model, index.layouts, group_column)
        self._feeds, self._model, self._fit = index.feeds, model, fit
        self.has_labels = fit.has_labels
        self.notes = [*index.notes, *fit.notes] if notes is None else notes
        self._lengths = _lengths((each, fit.bindings[each.file][0]) for each in index.layouts)
        self.grouping = None
        if group_column is not None:
            keys = (feed.load().get(group_column, "") for feed in index.feeds)
            self.grouping = read_grouping(group_column, keys, self.name)

    def __len__(self) -> int:
        return len(self._feeds)

    def name(self, index: int) -> str:
        return self._feeds[index].name

    def length(self, index: int) -> int:
        return self._lengths[self._feeds[index].layout.file]

    def member(self, index: int) -> str | None:
        return member_name(self._model, self._binding(index).member)

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        for index in map(int, indexes):
            binding, arrays = self._binding(index), self._feeds[index].load()
            try:
                feed = binding.feed(arrays)
            except DataError as error:
                raise DataError(f"{self.name(index)}: {error}") from None
            labels = None if binding.label is None else np.atleast_1d(arrays[binding.label])
            yield Batch(feed, (index,), labels, member=self.member(index))

    def _binding(self, index: int) -> Binding:
        """Members that fit equally well take turns."""
        fits = self._fit.bindings[self._feeds[index].layout.file]
        return fits[index % len(fits)]


def _lengths(layouts: Iterable[tuple[Layout, Binding]]) -> dict[str, int]:
    """By layout, the extent of the axis that varies most; or else of the longest free axis."""
    extents: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
    longest_free = {}
    for layout, binding in layouts:
        longest_free[layout.file] = 1
        for source in binding.sources:
            shape = list(layout.arrays[source.keys[0]].shape)
            if source.new_axis is not None:
                shape.insert(source.new_axis, 1)
            free = free_extents(source, tuple(shape))
            longest_free[layout.file] = max([longest_free[layout.file], *free.values()])
            # In a set of models, the length may be fixed within each and differ between them.
            fixed = {a: n for a, n in enumerate(shape) if _is_fixed(source.input.shape, a)}
            sizes = {0: len(source.keys)} if source.input.kind == "sequence" else fixed | free
            for axis, size in sizes.items():
                extents[source.input.name, axis][layout.file] = size
    widest = max(extents.values(), key=_spread, default={})
    return longest_free | (widest if widest and _spread(widest) else {})


def _is_fixed(shape: Sequence[object] | None, axis: int) -> bool:
    return shape is not None and axis < len(shape) and isinstance(shape[axis], int)


def _spread(sizes: dict[str, int]) -> int:
    return max(sizes.values()) - min(sizes.values())
