"""Turns a column of labels into what the metrics compare with the model's output."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.summary import Caveat, ColumnInfo
from narrowcast.errors import DataError
from narrowcast.errors.wording import did_you_mean, quoted
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.spec.preprocessing import Preprocessing

_REMEDY = "give the classes' names in the model's order with --classes, or number the labels"


@dataclass(frozen=True)
class Labels:
    """How a dataset's labels are read. Without `column` it has none."""

    column: ColumnInfo | None = None
    indexes: Mapping[str, int] | None = None
    """For labels that are class names."""
    notes: Sequence[str] = ()
    obstacle: str | None = None
    """Why the labels that the data has cannot serve. That stops only a metric that needs them."""

    def encode(self, cells: Iterable[str], number: Callable[[str], float]) -> NDArray[Any]:
        if self.indexes is not None:
            return np.array([self.indexes[cell] for cell in cells], np.int64)
        if self.column is None or not self.column.numeric:
            return np.array(list(cells), str)
        values = np.array([number(cell) for cell in cells])
        is_whole = self.column.whole and np.abs(values).max() < 2**53
        return values.astype(np.int64) if is_whole else values


def plan_labels(
    column: ColumnInfo | None, classes: Sequence[str] | None, member: MemberInfo
) -> Labels:
    """Match the column's classes with the model's, also where they are stored in another form."""
    labels = _plan(column, classes, member)
    if column is None or member.writes_text:
        return labels
    known = _indexes_by_name(classes or ())
    if column.names and all(_plain(name) in known for name in column.names):
        indexes = {str(at): known[_plain(name)] for at, name in enumerate(column.names)}
        note = f"The labels were matched to the model's classes by name: {quoted(column.names)}."
        return Labels(column, indexes, [note])
    if column.names:
        note = f"The model's classes are taken to be, in this order, {quoted(column.names)}."
        return replace(labels, notes=[*labels.notes, note])
    # `A` and `a` may be two classes, so they merge only if the model has no room for both.
    names = column.values or []
    for form in (_composed, _plain) if labels.obstacle else ():
        uses = Counter(map(form, names))
        merged = _plan(column.model_copy(update={"values": sorted(uses)}), classes, member)
        if len(uses) < len(names) and merged.indexes is not None:
            alike = quoted(name for name in names if uses[form(name)] > 1)
            note = f"Labels that differ only in case or form are one class: {alike}."
            indexes = {name: merged.indexes[form(name)] for name in names}
            return Labels(column, indexes, [*merged.notes, note])
    return labels


def _plan(column: ColumnInfo | None, classes: Sequence[str] | None, member: MemberInfo) -> Labels:
    """Numbers stand for themselves. Names are looked up in `classes`, or else sorted."""
    if column is None:
        return Labels()
    if member.writes_text:  # a reference stays text even if it is a number, and may be empty
        return Labels(column.model_copy(update={"numeric": False}))
    if column.fault is not None:
        raise DataError(column.fault)
    if column.numeric or member.outputs[0].dtype == "string":
        return Labels(column)
    if column.values is None:
        return unusable(f'"{column.name}" holds neither numbers nor class names: name another')
    known = _indexes_by_name(classes or ())
    unknown = [name for name in column.values if _plain(name) not in known]
    count = class_count(member.outputs[0])
    if not unknown:
        indexes = {name: known[_plain(name)] for name in column.values}
        if classes is None or count in (None, len(classes)):
            return Labels(column, indexes)
        found = f"{len(classes)} classes are named but the model has {count}"
        return Labels(column, indexes, [Caveat(f"{found}: name exactly its own with --classes.")])
    if len(unknown) < len(column.values):
        return unusable(
            f'the label "{unknown[0]}" is none of the classes {quoted(classes or ())}'
            f"{did_you_mean(unknown[0], classes or ())}: correct it, or {_REMEDY}"
        )
    found = f"the labels name {len(column.values)} classes ({quoted(column.values)})"
    if count not in (None, len(column.values)):
        return unusable(f"{found} but the model has {count}: {_REMEDY}")
    if classes and len(classes) != len(column.values):
        return unusable(f"{found}, and none is among the named {quoted(classes)}: {_REMEDY}")
    note = f"The classes were numbered from 0 in sorted order: {quoted(column.values)}."
    return Labels(column, {name: index for index, name in enumerate(column.values)}, [note])


def unread_labels(columns: Iterable[ColumnInfo], options: Preprocessing) -> list[str]:
    """For data without labels, name the columns that might hold them."""
    if options.label_column is not None or not (names := [each.name for each in columns]):
        return []
    return [Caveat(f"No labels were read: name one of {quoted(names)} with --label-column.")]


def unusable(obstacle: str) -> Labels:
    note = Caveat(f"The labels were left out, because {obstacle}.")
    return Labels(notes=[note], obstacle=obstacle)


def _indexes_by_name(classes: Sequence[str]) -> dict[str, int]:
    """ImageNet's names list synonyms, as in `tench, Tinca tinca`. One that is unique will do."""
    synonyms: dict[str, set[int]] = {}
    for index, name in enumerate(classes):
        for part in name.split(","):
            synonyms.setdefault(_plain(part), set()).add(index)
    unique = {name: min(found) for name, found in synonyms.items() if len(found) == 1}
    return unique | {_plain(name): index for index, name in enumerate(classes)}


def class_count(output: ValueInfo) -> int | None:
    if not output.is_float or not output.shape or len(output.shape) < 2:
        return None
    sizes = [dim for dim in output.shape[1:] if dim != 1] or [2]  # one score decides two classes
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], int) else None


def _composed(name: str) -> str:
    return unicodedata.normalize("NFKC", name)


def _plain(name: str) -> str:
    return " ".join(_composed(name).casefold().replace("_", " ").split())
