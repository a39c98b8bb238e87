"""Read feeds as streams, whose arrays have the steps along an extra first axis."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from narrowcast.data.batch import Batch
from narrowcast.data.batching import member_name
from narrowcast.data.binding import Binding, assign_keys, bind_best
from narrowcast.data.conversions import fits
from narrowcast.data.feeds import FeedFit, FeedIndex
from narrowcast.data.formats import FORMATS
from narrowcast.data.formats.arrays import Arrays
from narrowcast.data.formats.base import FeedFormat, Fit
from narrowcast.data.stacked import StackedFit
from narrowcast.data.summary import DatasetInfo, Layout
from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import ModelInfo, ValueInfo

_LATE_PARTS = 8
"""The last of this many parts of a long stream is also scored alone."""
_LONE_STREAM = (
    "The data is one stream, so one half of it calibrates and the other is held out, each played "
    "twice for the full length. Several streams give a firmer verdict."
)


@dataclass(frozen=True)
class _Stream:
    """This says which arrays of a file have steps, and what one step of them looks like."""

    steps: int
    stepped: frozenset[str]
    step: Layout


def holds_streams(info: DatasetInfo | None, model: ModelInfo, state: Collection[str]) -> bool:
    """Return whether the data has steps for any input of `model` that is not in `state`."""
    if info is None or not issubclass(FORMATS[info.format], FeedFormat | Arrays):
        return False
    if info.format == Arrays.name:
        with suppress(DataError):  # rows that each bring their state are samples of one step
            return not StackedFit(model, info.layouts[0])
    return any(set(_stepped(each, model).values()) - set(state) for each in info.layouts)


def count_files(info: DatasetInfo) -> int:
    return 1 if info.format == Arrays.name else info.samples


class StreamFit:
    """Fit streams of these layouts to a model, or raise `DataError`."""

    def __init__(self, model: ModelInfo, layouts: Sequence[Layout]) -> None:
        self.streams = {layout.file: _read(layout, model) for layout in layouts}
        self.feeds = FeedFit(model, [stream.step for stream in self.streams.values()])
        for layout in layouts:
            label, steps = (
                self.feeds.bindings[layout.file][0].label,
                self.streams[layout.file].steps,
            )
            if label is not None and (shape := layout.arrays[label].shape)[:1] != (steps,):
                raise DataError(
                    f'{layout.file} has {steps} steps but its "{label}" is {shape_text(shape)}: '
                    "give a label for each step, with -100 for a step that has no class"
                )

    def summary(self, files: int) -> Fit:
        longest = max(stream.steps for stream in self.streams.values())
        read = f"A sample is a stream of up to {longest} steps, and the latency is that of a step."
        notes = [read, *self.feeds.notes, *([_LONE_STREAM] if files == 1 else [])]
        return Fit(max(files, 2), self.feeds.has_labels, notes)


class StreamDataset:
    """A sample is a stream. Its feed holds the first state, and each other input by step."""

    generated = False
    grouping = None

    def __init__(self, index: FeedIndex, model: ModelInfo, state: Collection[str]) -> None:
        self._feeds, self._model, self._state = index.feeds, model, state
        self._fit = StreamFit(model, index.layouts)
        summary = self._fit.summary(len(self._feeds))
        self._count, self.has_labels, self.notes = (
            summary.samples,
            summary.has_labels,
            [*index.notes, *summary.notes],
        )
        self._longest = max(stream.steps for stream in self._fit.streams.values())

    def __len__(self) -> int:
        return self._count

    def name(self, index: int) -> str:
        if len(self._feeds) == 1:
            return f"the {('first', 'second')[index]} half of {self._feeds[0].name}"
        return self._feeds[index].name

    def length(self, index: int) -> int:
        return self._fit.streams[self._file(index)].steps

    def member(self, index: int) -> str | None:
        return member_name(self._model, self._binding(index).member)

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        for index in map(int, indexes):
            try:
                yield self._batch(index)
            except DataError as error:
                raise DataError(f"{self.name(index)}: {error}") from None

    def _batch(self, index: int) -> Batch:
        stream, binding = self._fit.streams[self._file(index)], self._binding(index)
        arrays, order = self._feeds[index % len(self._feeds)].load(), np.arange(stream.steps)
        if len(self._feeds) == 1:
            order = np.resize(np.array_split(order, 2)[index], stream.steps)
        first = binding.feed(
            {k: a[order[0]] if k in stream.stepped else a for k, a in arrays.items()}
        )
        feed: dict[str, Any] = {
            name: value if name in self._state else [value] * stream.steps
            for name, value in first.items()
        }
        for source in binding.sources:
            if (key := source.keys[0]) in stream.stepped and source.input.name not in self._state:
                axis = None if source.new_axis is None else source.new_axis + 1
                steps = replace(source, new_axis=axis).value({key: arrays[key][order]})
                feed[source.input.name] = [steps[step, ...] for step in range(stream.steps)]
        # The ends of short streams would hide what happens late in the long ones.
        late = stream.steps // _LATE_PARTS if 2 * stream.steps >= self._longest else 0
        return Batch(
            feed,
            (index,),
            None if binding.label is None else arrays[binding.label][order],
            member=self.member(index),
            late_share=Fraction(late, stream.steps),
        )

    def _file(self, index: int) -> str:
        return self._feeds[index % len(self._feeds)].layout.file

    def _binding(self, index: int) -> Binding:
        bindings = self._fit.feeds.bindings[self._file(index)]
        return bindings[index % len(self._feeds) % len(bindings)]


def _read(layout: Layout, model: ModelInfo) -> _Stream:
    counts = {key: layout.arrays[key].shape[0] for key in _stepped(layout, model)}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f'"{key}" has {count}' for key, count in counts.items())
        raise DataError(
            f"the arrays of {layout.file} disagree on the number of steps ({listed}): give each "
            "the same length along axis 0, or the input's own shape if it never changes"
        )
    if 0 in counts.values():
        raise DataError(f"{layout.file} has no steps: remove it, or save the stream again")
    arrays = {
        key: array.model_copy(update={"shape": array.shape[1:]}) if key in counts else array
        for key, array in layout.arrays.items()
    }
    step = Layout(file=layout.file, arrays=arrays)
    try:
        bind_best(model, step, stacked=False)
    except DataError as error:
        raise DataError(f"a step of {error}") from None
    return _Stream(max(counts.values(), default=1), frozenset(counts), step)


def _stepped(layout: Layout, model: ModelInfo) -> dict[str, str]:
    """Return the arrays that have an axis of steps, each with the input that it feeds."""
    stepped = {}
    for member in model.members:
        keys = assign_keys(member, layout.arrays)
        for value in member.inputs:
            key = keys.get(value.name, ("",))[0]
            if key and value.kind == "tensor" and _has_steps(value, layout.arrays[key].shape):
                stepped[key] = value.name
    return stepped


def _has_steps(value: ValueInfo, found: tuple[int, ...]) -> bool:
    if (wanted := value.shape) is None or len(found) != len(wanted):
        return wanted is not None and len(found) == len(wanted) + 1
    # [steps, 128] cannot be one [1, 128], so its steps only leave out an axis of 1.
    lacking = ([*found[1 : axis + 1], 1, *found[axis + 1 :]] for axis in range(len(wanted)))
    return not fits(wanted, found) and any(fits(wanted, shape) for shape in lacking)
