"""Feeds a model from a table's columns of numbers or categories."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.summary import ColumnInfo, DatasetInfo
from narrowcast.data.tables.roles import find_column, is_serial, named_label, text_roles
from narrowcast.data.tables.table import Table
from narrowcast.errors import DataError
from narrowcast.errors.wording import did_you_mean, quoted, shape_text
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.spec.preprocessing import Preprocessing


@dataclass(frozen=True)
class Feature:
    """The columns that make one input, in order."""

    input: ValueInfo
    columns: Sequence[ColumnInfo]

    @property
    def dtype(self) -> str:
        if self.input.dtype == "string":
            return "string"
        return "float64" if self.input.is_float else "int64"

    @property
    def fills(self) -> bool:
        dims, count = _sample_dims(self.input), len(self.columns)
        fixed, free = _fixed_width(dims), sum(not isinstance(dim, int) for dim in dims)
        return 0 < fixed <= count and free < 2 and (count % fixed == 0 if free else count == fixed)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        dims, count = _sample_dims(self.input), len(self.columns)
        return tuple(dim if isinstance(dim, int) else count // _fixed_width(dims) for dim in dims)

    @property
    def is_exact(self) -> bool:
        return len(self.columns) == _fixed_width(_sample_dims(self.input))

    def check(self) -> None:
        for column in self.columns if self.dtype != "string" else ():
            if column.numeric and column.fault is not None:
                raise DataError(column.fault)
            if not column.numeric or (self.dtype == "int64" and not column.whole):
                raise DataError(
                    f'input "{self.input.name}" wants {self.input.dtype} but column '
                    f'"{column.name}" holds {"fractions" if column.numeric else "text"}: convert it'
                )
        if not self.fills:
            raise DataError(
                f'input "{self.input.name}" is {shape_text(self.input.shape)}, which the table\'s '
                f"{len(self.columns)} columns ({quoted(c.name for c in self.columns)}) do not "
                "fill: name the right ones with --columns, and the labels with --label-column"
            )


def plan_features(
    info: DatasetInfo, member: MemberInfo, options: Preprocessing
) -> tuple[list[Feature], ColumnInfo | None]:
    """Each input's columns, and the labels' column."""
    inputs = [value for value in member.inputs if not value.optional]
    if not inputs or any(value.kind != "tensor" for value in inputs):
        raise DataError("a table can only feed a model's tensor inputs: give .npz files")
    features = [Feature(value, _named_after(value, info)) for value in inputs]
    if len(inputs) == 1 and (options.columns or not features[0].fills):
        columns, label = _columns_of_one_input(info, inputs[0], options)
        features = [Feature(inputs[0], columns)]
        texts = [c.name for c in info.columns if not (c.numeric or c is label or is_serial(c))]
        if texts and columns and not options.columns and not features[0].fills:
            raise DataError(
                f'input "{inputs[0].name}" is {shape_text(inputs[0].shape)}, but the table has '
                f"{len(columns)} columns of numbers, and text in {quoted(texts)}: write numbers "
                "without units or signs such as %, or name the right ones with --columns"
            )
    else:
        taken = [column for feature in features for column in feature.columns]
        label = named_label(info.columns, options, taken=taken)
    for feature in features:
        if not feature.columns:
            name, names = feature.input.name, [column.name for column in info.columns]
            raise DataError(
                f'no column feeds input "{name}"{did_you_mean(name, set(names) - {name})}: the '
                f"table has {quoted(names)}; write one value a cell, with commas between them, "
                f'under "{name}", or "{name}_0", "{name}_1" and so on. Text needs a model with '
                "token inputs, and its tokenizer.json"
            )
        feature.check()
    return features, label


def read_feature(table: Table, feature: Feature, path: Path) -> NDArray[Any]:
    """[rows, ...], kept in the file `path` unless it is text."""
    names, shape = [c.name for c in feature.columns], (table.count, *feature.sample_shape)
    if feature.dtype == "string":
        return np.array([table.cells(name) for name in names], object).T.reshape(shape)
    with path.open("wb") as file:  # a write through a mapping crashes on a full disk
        for name, numbers in zip(names, map(table.numbers, names), strict=True):
            if feature.dtype == "int64" and abs(numbers).max() >= 2**63:
                raise DataError(f'column "{name}" holds a number too large for int64: correct it')
            file.write(numbers.astype(feature.dtype).data)
    return np.memmap(path, feature.dtype, "r").reshape(len(names), -1).T.reshape(shape)


def _named_after(value: ValueInfo, info: DatasetInfo) -> list[ColumnInfo]:
    """The column with the input's name, or those numbered after it: `x_0`, `x_1`, ..."""
    numbered = []
    for column in info.columns if info.has_header else ():
        pattern = rf"{re.escape(value.name)}(?:[._ ]?([0-9]{{1,9}}))?"
        if match := re.fullmatch(pattern, column.name, re.IGNORECASE):
            if match[1] is None:
                return [column]
            numbered.append((int(match[1]), column))
    return [column for _, column in sorted(numbered, key=lambda each: each[0])]


def _columns_of_one_input(
    info: DatasetInfo, value: ValueInfo, options: Preprocessing
) -> tuple[list[ColumnInfo], ColumnInfo | None]:
    if value.dtype == "string" and _fixed_width(_sample_dims(value)) == 1:
        return text_roles(info.columns, options, has_header=info.has_header)
    given = [find_column(info.columns, name) for name in options.columns or ()]
    label = named_label(info.columns, options, taken=given)
    if given:
        return given, label
    numeric = [column for column in info.columns if column.numeric and not is_serial(column)]
    features = [column for column in numeric if column is not label]
    is_coordinate = label is not None and label.name.casefold() == "y" and not options.label_column
    if is_coordinate and not Feature(value, features).fills:
        return numeric, None
    if label is None and options.label_column is None and not info.has_header:
        return _split_off_label(info.columns, features, value)
    return features, label


def _split_off_label(
    columns: Sequence[ColumnInfo], features: list[ColumnInfo], value: ValueInfo
) -> tuple[list[ColumnInfo], ColumnInfo | None]:
    """Without a header, a spare last column of classes holds labels, unless the first could."""
    if Feature(value, features).fills:
        names = [column for column in columns if column.categorical and not column.numeric]
        return features, names[0] if len(names) == 1 else None
    is_classes = [column.categorical for column in features[:1] + features[-1:]]
    if is_classes == [False, True] and Feature(value, features[:-1]).fills:
        return features[:-1], features[-1]
    return features, None


def _sample_dims(value: ValueInfo) -> list[int | str | None]:
    """Without the batch axis. An input of one fixed axis is a single sample."""
    if value.shape is None:
        return [None]
    if len(value.shape) == 1 and isinstance(value.shape[0], int):
        return list(value.shape)
    return [dim for axis, dim in enumerate(value.shape) if axis != value.batch_axis]


def _fixed_width(dims: Sequence[int | str | None]) -> int:
    return math.prod(dim for dim in dims if isinstance(dim, int))
