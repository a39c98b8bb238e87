"""Give every batch the same shapes, for a target that takes no others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Batch
from narrowcast.data.dataset import Dataset
from narrowcast.data.text.inputs import find_ids, find_mask
from narrowcast.errors import DataError, ModelError, SpecError
from narrowcast.errors.wording import did_you_mean, shape_text
from narrowcast.graph.signature import Dim, MemberInfo, ModelInfo, ValueInfo
from narrowcast.spec import Spec
from narrowcast.tasks.base import IGNORED_LABEL

Shapes = Mapping[str, tuple[int, ...]]


def sized_for_reading(model: ModelInfo, spec: Spec) -> ModelInfo:
    """Return the signature with the user's sizes, so that images are resized to them.

    Rows and tokens stay free. They are padded later, where a longer text is an error.
    """
    (member,) = model.members
    given, tokens = _given_sizes(member, spec), _token_inputs(member)
    inputs = []
    for value in member.inputs:
        if value.shape and value not in tokens:
            shape, axis = list(given[value.name]), value.batch_axis
            shape[axis] = value.shape[axis]
            value = value.model_copy(update={"shape": shape})
        inputs.append(value)
    return model.model_copy(update={"members": [member.model_copy(update={"inputs": inputs})]})


class FixedDataset:
    """Pad tokens to one length, and repeat samples up to one batch size."""

    generated = False

    def __init__(self, samples: Dataset, member: MemberInfo, spec: Spec) -> None:
        self._samples, self._inputs = samples, member.inputs
        self._tokens, given = _token_inputs(member), _given_sizes(member, spec)
        rows = (given[value.name][value.batch_axis] for value in member.inputs if value.shape)
        self._rows = next((n for n in rows if isinstance(n, int)), spec.batch_size or 1)
        self.shapes = self._with_largest_sizes(given)
        self.has_labels, self.grouping = samples.has_labels, samples.grouping
        self.notes, self.name, self.length = samples.notes, samples.name, samples.length
        self.member = samples.member

    def __len__(self) -> int:
        return len(self._samples)

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        for batch in self._samples.batches(indexes, self._rows):
            fitted = self._fit(batch)
            yield batch if fitted is batch else replace(fitted, unpadded=batch.feed)

    def _with_largest_sizes(self, given: Mapping[str, Sequence[Dim]]) -> Shapes:
        may_vary = any(
            value.shape is None or not all(isinstance(dim, int) for dim in given[value.name])
            for value in self._inputs
        )
        full = self._samples.batches([0] * self._rows, self._rows)
        others = self._samples.batches(range(len(self)) if may_vary else (), 1)
        largest: dict[str, tuple[int, ...]] = {}
        for batch in chain(full, others):
            for name, shape in ((n, np.shape(array)) for n, array in batch.feed.items()):
                largest[name] = tuple(map(max, largest.get(name, shape), shape))
        for name in largest.keys() & given.keys():
            sizes = zip(given[name] or largest[name], largest[name], strict=True)
            largest[name] = tuple(own if isinstance(own, int) else most for own, most in sizes)
        return largest

    def _fit(self, batch: Batch) -> Batch:
        batch = self._padded(batch) if self._tokens else batch
        feed, found, rows = dict(batch.feed), 0, 0
        for value in (value for value in self._inputs if value.name in feed):
            array, wanted, axis = feed[value.name], self.shapes[value.name], value.batch_axis
            if array.ndim == len(wanted) > 0 and 0 < array.shape[axis] < wanted[axis]:
                found, rows = array.shape[axis], wanted[axis]
                feed[value.name] = array.take(range(rows), axis, mode="wrap")
            if feed[value.name].shape != wanted:
                raise self._misfit(batch, value, array)
        if not rows:
            return batch

        def repeated(array: NDArray[Any] | None) -> NDArray[Any] | None:
            if array is None or len(array) != found:
                return array
            return array.take(range(rows), 0, mode="wrap")

        batch = replace(batch, feed=feed, real_tokens=repeated(batch.real_tokens))
        if found > len(batch.samples):  # all rows of a whole feed belong to its one sample
            return replace(batch, labels=repeated(batch.labels))
        return replace(batch, filler_rows=rows - found)

    def _padded(self, batch: Batch) -> Batch:
        ids, axis = self._tokens[0], 1 - self._tokens[0].batch_axis
        rows, length = np.moveaxis(batch.feed[ids.name], axis, 1).shape
        if (missing := self.shapes[ids.name][axis] - length) <= 0:
            return batch

        def pad(array: NDArray[Any], fill: int, axis: int = 1) -> NDArray[Any]:
            widths = [(0, missing * (each == axis)) for each in range(array.ndim)]
            return np.pad(array, widths, constant_values=fill)

        feed, real, labels = dict(batch.feed), batch.real_tokens, batch.labels
        for value in (value for value in self._tokens if value.name in feed):
            feed[value.name] = pad(feed[value.name], batch.pad_id * (value is ids), axis)
        if labels is not None and labels.shape[1:] == (length,) and labels.dtype.kind in "iu":
            labels = pad(labels.astype(np.int64), IGNORED_LABEL)
        real = pad(np.ones((rows, length), bool) if real is None else real, 0)
        return replace(batch, feed=feed, real_tokens=real, labels=labels)

    def _misfit(self, batch: Batch, value: ValueInfo, array: NDArray[Any]) -> DataError:
        wanted, sample = self.shapes[value.name], self.name(max(batch.samples, key=self.length))
        remedy = "only tokens with a mask can be padded, so give samples of one size"
        axis = value.batch_axis
        if array.ndim == len(wanted) > 0 and array.shape[axis] > wanted[axis]:
            remedy = "give samples of fewer rows, or a larger batch size"
        elif value in self._tokens:
            longest = wanted[1 - value.batch_axis]
            remedy = f"give a larger --shape, or cut it, as --max-length {longest} does to a text"
        return DataError(
            f'a sample does not fit ({sample}): it gives "{value.name}" {shape_text(array.shape)}, '
            f"but the fixed shape is {shape_text(wanted)}: {remedy}"
        )


def _token_inputs(member: MemberInfo) -> list[ValueInfo]:
    """Return the ids and all that runs beside them, if a mask can hide their padding."""
    ids, mask = find_ids(member), find_mask(member)
    if ids is None or mask is None or any(len(each.shape or ()) != 2 for each in (ids, mask)):
        return []
    others = (v for v in member.inputs if v is not ids and len(v.shape or ()) == 2)
    return [ids, *(v for v in others if v is mask or not (v.is_float or _is_sized(v, ids)))]


def _is_sized(value: ValueInfo, ids: ValueInfo) -> bool:
    """Return whether an input has a width of its own, and not that of the ids."""
    width, length = ((each.shape or [])[1 - each.batch_axis] for each in (value, ids))
    return isinstance(width, int) and width != length


def _given_sizes(member: MemberInfo, spec: Spec) -> dict[str, list[Dim]]:
    """Return each input's shape with the user's sizes. Axes of one name share a size."""
    by_name, tokens = {value.name: value for value in member.inputs}, _token_inputs(member)
    for value in member.inputs:
        if value.kind != "tensor" or value.dtype == "string":
            raise ModelError(f'input "{value.name}" is no tensor of numbers, as an NPU needs')

    def axes(value: ValueInfo) -> list[object]:
        like = tokens[0] if value in tokens else value
        return [dim or (like.name, axis) for axis, dim in enumerate(like.shape or ())]

    batched = (axes(value)[value.batch_axis] for value in member.inputs if value.shape)
    free = [axis for axis in batched if not isinstance(axis, int)]
    sizes: dict[object, int] = dict.fromkeys(free, spec.batch_size) if spec.batch_size else {}
    for name, shape in spec.shape.items():
        if name not in by_name:
            raise SpecError(f'the model has no input "{name}"{did_you_mean(name, by_name)}')
        value = by_name[name]
        own = [] if value.shape is None else axes(value)
        known = [a if isinstance(a, int) else sizes.get(a) for a in own]
        if spec.batch_size not in (None, *shape[value.batch_axis :][:1]):
            raise SpecError(f'the shape of "{name}" contradicts the batch size: give one of them')
        if value.shape is not None and (
            len(own) != len(shape)
            or any(k not in (n, None) for k, n in zip(known, shape, strict=True))
        ):
            found = shape_text([k or dim for k, dim in zip(known, value.shape, strict=True)])
            raise SpecError(f'input "{name}" is {found}, so it cannot be {shape_text(shape)}')
        sizes |= zip(own, shape, strict=False)
    given: dict[str, list[Dim]] = {
        value.name: [
            sizes.get(a, dim) for a, dim in zip(axes(value), value.shape or (), strict=True)
        ]
        for value in member.inputs
    }
    return given | {name: list(shape) for name, shape in spec.shape.items()}
