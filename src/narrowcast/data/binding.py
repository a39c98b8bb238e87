"""Matches named arrays to a model's inputs.

This works on names, types and shapes alone, so that a server refuses data at submission with the
very words that reading it would give.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Feed
from narrowcast.data.conversions import check_dtype, convert, fits, missing_unit_axis, shape_error
from narrowcast.data.implied import implied_inputs, is_implied
from narrowcast.data.summary import ArrayInfo, Caveat, Layout
from narrowcast.errors import DataError
from narrowcast.errors.wording import did_you_mean, quoted
from narrowcast.graph.signature import TOKENS, MemberInfo, ModelInfo, ValueInfo, is_batch_symbol

LABEL_NAMES = ("label", "labels")
_LIKE_LABELS = re.compile(r"label|target|class|(^|_)(y|gt)(_|$)|^arr_", re.IGNORECASE)
_UNNAMED = re.compile(r"arr_([0-9]+)")


@dataclass(frozen=True)
class Source:
    """Where one input comes from."""

    input: ValueInfo
    keys: tuple[str, ...]
    """One array, or the items of a sequence."""
    new_axis: int | None = None
    """An axis of 1 that the data leaves out."""
    whole_rows: bool = False
    """Stacked data only: each row is the complete input, with any batch axis that it has."""

    def value(self, arrays: Mapping[str, NDArray[Any]]) -> Any:
        if self.input.kind == "sequence":
            return [convert(arrays[key], self.input) for key in self.keys]
        array = arrays[self.keys[0]]
        if self.new_axis is not None:
            array = np.expand_dims(array, self.new_axis)
        return convert(array, self.input)


@dataclass(frozen=True)
class Binding:
    member: MemberInfo
    sources: tuple[Source, ...]
    implied: tuple[ValueInfo, ...]
    label: str | None
    ignored: tuple[str, ...]
    notes: tuple[str, ...]

    def feed(self, arrays: Mapping[str, NDArray[Any]]) -> Feed:
        given = {source.input.name: source.value(arrays) for source in self.sources}
        return given | implied_inputs(self.implied, given)

    @property
    def awkwardness(self) -> tuple[int, int, int]:
        """Lower is a better fit: all arrays used, nothing made up, the most sizes pinned."""
        dims = [dim for source in self.sources for dim in source.input.shape or ()]
        return len(self.ignored), len(self.notes), -sum(isinstance(dim, int) for dim in dims)


def bind_best(
    model: ModelInfo, layout: Layout, *, stacked: bool, group_column: str | None = None
) -> list[Binding]:
    """The members that the arrays fit best, or the one that their folder names."""
    folders = PurePosixPath(layout.file).parts[:-1]
    named = [m for m in model.members if {m.name, PurePosixPath(m.name).stem} & set(folders)]
    bindings, faults = [], []
    for member in named or model.members:
        try:
            bindings.append(bind(member, layout.arrays, group_column, stacked=stacked))
        except DataError as fault:
            faults.append(f"for {member.name}, {fault}" if len(model.members) > 1 else str(fault))
    if not bindings:
        raise DataError(f"{layout.file} does not fit the model: {'; '.join(faults[:3])}")
    best = min(binding.awkwardness for binding in bindings)
    return [binding for binding in bindings if binding.awkwardness == best]


def bind(
    member: MemberInfo, arrays: Mapping[str, ArrayInfo], group_column: str | None, *, stacked: bool
) -> Binding:
    """`stacked` arrays hold samples along axis 0; the others are one complete feed."""
    overridden = [value for value in member.defaults if value.name in arrays]
    keys = assign_keys(member, arrays) | {value.name: (value.name,) for value in overridden}
    sources, implied, notes = [], [], []
    used = {key for found in keys.values() for key in found}
    for value in [*member.inputs, *overridden]:
        if value.name in keys:
            sources.append(_fit(value, keys[value.name], arrays, stacked))
            notes += _conversion_notes(sources[-1], arrays)
        elif is_implied(value) and TOKENS in keys:
            implied.append(value)
        elif not value.optional:
            raise _missing(value, member, arrays, used)
    label = find_label([key for key in arrays if key not in used])
    ignored = tuple(key for key in arrays if key not in {*used, label, group_column})
    if implied:
        notes.append(implied_note(implied))
    left_out = f"The model has no input for {quoted(ignored)} in the data: left out."
    if label is None and any(map(_LIKE_LABELS.search, ignored)):
        notes.append(Caveat(f'{left_out} Labels must be named "{LABEL_NAMES[0]}".'))
    elif ignored:
        notes.append(left_out)
    return Binding(member, tuple(sources), tuple(implied), label, ignored, tuple(notes))


def find_label(keys: list[str]) -> str | None:
    return next((key for name in LABEL_NAMES for key in keys if key.casefold() == name), None)


def implied_note(implied: list[ValueInfo]) -> str:
    return f"Filled in as for a first step of generation: {quoted(v.name for v in implied)}."


def assign_keys(member: MemberInfo, arrays: Mapping[str, ArrayInfo]) -> dict[str, tuple[str, ...]]:
    exact = {value.name for value in member.inputs}
    loose = {key.casefold(): key for key in arrays if key not in exact}
    placed = {arrays[key].position: key for key in loose.values()}
    keys: dict[str, tuple[str, ...]] = {}
    for position, value in enumerate(member.inputs):
        if value.kind == "sequence":
            for stem in (value.name, f"arr_{position}"):
                count = sum(bool(re.fullmatch(rf"{re.escape(stem)}\.[0-9]+", k)) for k in arrays)
                items = tuple(f"{stem}.{index}" for index in range(count))
                if items and all(item in arrays for item in items):
                    keys.setdefault(value.name, items)
        elif value.name in arrays:
            keys[value.name] = (value.name,)
        elif key := loose.get(value.name.casefold()) or loose.get(f"arr_{position}"):
            keys[value.name] = (key,)
        elif position in placed:
            keys[value.name] = (placed[position],)
    return keys


def _missing(
    value: ValueInfo, member: MemberInfo, arrays: Mapping[str, ArrayInfo], used: set[str]
) -> DataError:
    spare = [key for key in arrays if key not in used]
    wanted = f'"{value.name}"'
    if value.kind == "sequence":
        wanted = f'"{value.name}.0", "{value.name}.1" and so on'
    elif value.name == TOKENS and any(arrays[key].dtype == "string" for key in spare):
        wanted += ", or add the model's tokenizer with --tokenizer to read the text"
    return DataError(
        f'input "{value.name}" is missing{did_you_mean(value.name, spare)}: the data has '
        f"{quoted(arrays)} and the model takes {quoted(v.name for v in member.inputs)}; "
        f"save its values as {wanted}"
    )


def _fit(
    value: ValueInfo, keys: tuple[str, ...], arrays: Mapping[str, ArrayInfo], stacked: bool
) -> Source:
    if value.kind not in ("tensor", "sequence"):
        raise DataError(
            f'input "{value.name}" is not a tensor or a sequence of tensors, so no data can feed '
            "it: export the model with tensor inputs"
        )
    for key in keys:
        check_dtype(value, arrays[key].dtype, len(arrays[key].shape))
    if value.kind == "sequence":
        for key in keys:
            found = arrays[key].shape
            if value.shape is not None and not fits(value.shape, found[stacked:]):
                raise shape_error(value, found, stacked=False)
        return Source(value, keys, whole_rows=stacked)
    if value.shape is None:
        return Source(value, keys)
    fit = _fit_stacked if stacked else _fit_feed
    return fit(value, keys, arrays[keys[0]].shape)


def _fit_feed(value: ValueInfo, keys: tuple[str, ...], found: tuple[int, ...]) -> Source:
    wanted, axis = value.shape or [], value.batch_axis
    if fits(wanted, found):
        return Source(value, keys)
    if fits(wanted, [*found[:axis], 1, *found[axis:]]):
        return Source(value, keys, new_axis=axis)
    if (unit := missing_unit_axis(wanted, found)) is not None:
        return Source(value, keys, new_axis=unit)
    raise shape_error(value, found, stacked=False)


def _fit_stacked(value: ValueInfo, keys: tuple[str, ...], found: tuple[int, ...]) -> Source:
    wanted, axis = value.shape or [], value.batch_axis
    if not found:
        if fits(wanted, ()) or fits(wanted, (1,)):  # one setting for all samples
            return Source(value, keys, new_axis=0 if wanted else None)
        raise shape_error(value, found, stacked=False)
    per_sample = wanted[:axis] + wanted[axis + 1 :]
    if wanted and fits(per_sample, found[1:]):
        return Source(value, keys)
    if fits(wanted, found[1:]):
        return Source(value, keys, whole_rows=True)
    if axis == 0 and (unit := missing_unit_axis(per_sample, found[1:])) is not None:
        return Source(value, keys, new_axis=unit + 1)
    raise shape_error(value, found, stacked=True)


def _conversion_notes(source: Source, arrays: Mapping[str, ArrayInfo]) -> list[str]:
    name, key, notes = source.input.name, source.keys[0], []
    if _UNNAMED.match(key) and not key.startswith(name):
        notes.append(f'An array without a name feeds "{name}", by its position.')
    elif arrays[key].position is not None and key.casefold() != name.casefold():
        notes.append(f'The tensor "{key}" feeds "{name}", by its position.')
    if source.input.dtype not in (arrays[key].dtype, None):
        notes.append(f'"{name}" was converted from {arrays[key].dtype} to {source.input.dtype}.')
    if source.new_axis is not None:
        notes.append(f'"{name}" was given an axis of 1 at position {source.new_axis}.')
    return notes


def free_extents(source: Source, shape: tuple[int, ...]) -> dict[int, int]:
    """Of an input with this shape, the axes that the model leaves free, apart from the batch."""
    declared = source.input.shape
    if declared is None or len(declared) != len(shape):
        return dict(enumerate(shape))
    return {
        axis: size
        for axis, (dim, size) in enumerate(zip(declared, shape, strict=True))
        if not isinstance(dim, int) and not is_batch_symbol(dim)
    }
