"""Samples along axis 0 of one array per input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Batch
from narrowcast.data.batching import chunks, fixed_batch_size, member_name, unfed_notes
from narrowcast.data.binding import LABEL_NAMES, Binding, Source, bind_best, free_extents
from narrowcast.data.grouping import read_grouping
from narrowcast.data.numpy_files import describe_array
from narrowcast.data.summary import Layout
from narrowcast.errors import DataError
from narrowcast.graph.signature import ModelInfo

LABEL_KEY = LABEL_NAMES[0]


class Rows(Protocol):
    """An array, or something that makes its rows on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


@dataclass(frozen=True)
class MadeRows:
    """Rows that a function makes one at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    make: Callable[[int], NDArray[Any]]

    def __getitem__(self, rows: Sequence[int], /) -> NDArray[Any]:
        return np.stack([self.make(row) for row in rows])


class StackedFit:
    """How stacked arrays feed a model. Raises `DataError` if they cannot."""

    def __init__(self, model: ModelInfo, layout: Layout, group_column: str | None = None) -> None:
        self.binding: Binding = bind_best(model, layout, stacked=True, group_column=group_column)[0]
        self.unfed_notes = unfed_notes(model, [self.binding.member.name])
        self.notes = [*self.binding.notes, *self.unfed_notes]
        self.varying = [s for s in self.binding.sources if layout.arrays[s.keys[0]].shape]
        self.samples = self._count(layout, group_column)
        self.one_at_a_time = any(source.whole_rows for source in self.varying)
        batched = [source.input for source in self.varying if not source.whole_rows]
        self.fixed_size = fixed_batch_size(batched)
        if self.one_at_a_time and self.fixed_size not in (None, 1):
            raise DataError(
                f"{layout.file} has a complete input in each row of some arrays but not of "
                f'"{batched[0].name}": give a folder of .npz files, each one complete feed'
            )

    def _count(self, layout: Layout, group_column: str | None) -> int:
        keys = [key for source in self.varying for key in source.keys]
        keys += filter(None, (self.binding.label, group_column))
        counts = {key: (layout.arrays[key].shape or (1,))[0] for key in keys}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f'"{key}" has {count}' for key, count in counts.items())
            raise DataError(
                f"the arrays of {layout.file} disagree on the number of samples ({listed}): "
                "give each the same length along axis 0"
            )
        return next(iter(counts.values()), 1)


class StackedDataset:
    """A reader that made the arrays itself gives its own `notes`, in place of the conversions."""

    generated = False

    def __init__(
        self,
        arrays: Mapping[str, Rows],
        model: ModelInfo,
        *,
        file: str,
        notes: Sequence[str] | None = None,
        name: Callable[[int], str] = "row {}".format,
        group_column: str | None = None,
    ) -> None:
        described = {key: describe_array(rows.dtype, rows.shape) for key, rows in arrays.items()}
        self._fit = StackedFit(model, Layout(file=file, arrays=described), group_column)
        self._arrays, self._name = arrays, name
        self._member = member_name(model, self._fit.binding.member)
        self.has_labels = self._fit.binding.label is not None
        self.notes = self._fit.notes if notes is None else notes
        self._length = max(map(self._free_extent, self._fit.varying), default=1)
        self.grouping = None
        if group_column is not None:
            keys = (arrays[group_column][[row]] for row in range(len(self)))
            self.grouping = read_grouping(group_column, keys, name)

    def __len__(self) -> int:
        return self._fit.samples

    def name(self, index: int) -> str:
        return self._name(index)

    def length(self, index: int) -> int:
        return self._length

    def member(self, index: int) -> str | None:
        return self._member

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        fit, label = self._fit, self._fit.binding.label
        for samples, rows in chunks(indexes, batch_size, fit.one_at_a_time or fit.fixed_size):
            arrays = {
                key: self._take(source, key, rows)
                for source in fit.binding.sources
                for key in source.keys
            }
            yield Batch(
                feed=fit.binding.feed(arrays),
                samples=samples,
                labels=None if label is None else np.array(self._arrays[label][list(samples)]),
                member=self._member,
                filler_rows=len(rows) - len(samples),
            )

    def _take(self, source: Source, key: str, rows: list[int]) -> NDArray[Any]:
        array = self._arrays[key]
        if not array.shape:
            return np.asarray(array[...])
        taken = np.asarray(array[rows])
        if source.whole_rows:
            return taken.reshape(taken.shape[1:])
        return np.moveaxis(taken, 0, source.input.batch_axis)

    def _free_extent(self, source: Source) -> int:
        shape = list(self._arrays[source.keys[0]].shape[1:])
        if not source.whole_rows:
            shape.insert(source.input.batch_axis, 1)
        if source.new_axis is not None:
            shape.insert(source.new_axis, 1)
        return max(free_extents(source, tuple(shape)).values(), default=1)
