"""JSON Lines or Parquet whose records hold nested lists of numbers: one sample each."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.array_file import ArrayFile
from narrowcast.data.binding import find_label
from narrowcast.data.dataset import Dataset
from narrowcast.data.feeds import MOST_LAYOUTS, FeedDataset, FeedIndex
from narrowcast.data.files import Files
from narrowcast.data.formats.arrays import Arrays
from narrowcast.data.formats.base import FeedFormat, Fit, Format
from narrowcast.data.grouping import find_group_column
from narrowcast.data.numpy_files import describe_array
from narrowcast.data.settings import TOKENIZER, unread_notes
from narrowcast.data.spans import widen_spans
from narrowcast.data.stacked import MadeRows, StackedDataset
from narrowcast.data.summary import DatasetInfo, Layout, Span
from narrowcast.data.tables.numbers import looks_numeric, parse_number
from narrowcast.data.tables.records import ONE_A_LINE, read_records
from narrowcast.data.tables.sources import holds_records, table_files
from narrowcast.errors import DataError
from narrowcast.errors.wording import excerpt
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec
from narrowcast.tasks import TASKS

Shape = tuple[int, ...]
_ANNOTATIONS = ("label", "labels", "tags", "answer", "answers", "answer_start")
"""Beside a text, lists under such keys are no model's inputs."""


class JsonFeeds(Format):
    """Records of one shape are batched like stacked arrays; others are each a complete feed."""

    name = "records"

    @staticmethod
    def matches(files: Files) -> bool:
        found = table_files(files)
        if not holds_records(found):
            return False
        start = [record for _, record in islice(read_records(found), 2)]
        if len(start) == 1:  # such as a document with a list or an object for each column
            fault = f"{found[0].name} is one record, which is too few samples: {ONE_A_LINE}"
            raise DataError(". ".join([fault, *unread_notes(files, found)]))
        values = start[0] if start else {}
        arrays = {key for key, value in values.items() if _holds_arrays(value)}
        has_text = any(isinstance(value, str) for value in values.values())
        only_annotate = all(key.casefold().endswith(_ANNOTATIONS) for key in arrays)
        is_for_tokenizer = has_text and (files.named(TOKENIZER) or only_annotate)
        texts = {name for task in TASKS for name in task.text_lists}
        has_words = any(_holds_words(each) for k, each in values.items() if k.casefold() in texts)
        return bool(arrays) and ("input_ids" in values or not (is_for_tokenizer or has_words))

    def __init__(self, files: Files) -> None:
        self._files, self._shards = files, table_files(files)
        self._name = self._shards[0].name
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._shapes: dict[tuple[Shape, ...], str] = {}
        self._keys = self._common_keys()
        count = 0
        spans: dict[str, Span] = {}
        for place, arrays in self._read():
            count += 1
            widen_spans(spans, arrays)
            self._shapes.setdefault(tuple(array.shape for array in arrays.values()), place)
            for key, array in arrays.items():
                self._note_type(key, array, place)
        if len(self._shapes) == 1:
            layouts = [self._layout([(count, *s) for s in next(iter(self._shapes))], None)]
        else:
            layouts = [self._layout(*each) for each in islice(self._shapes.items(), MOST_LAYOUTS)]
        has_labels = find_label(self._keys) is not None
        self.info = DatasetInfo(
            format=self.name,
            samples=count,
            has_labels=has_labels,
            layouts=layouts,
            spans=spans,
            notes=unread_notes(files, self._shards),
        )

    @staticmethod
    def fit(info: DatasetInfo, model: ModelInfo, spec: Spec) -> Fit:
        return (FeedFormat if len(info.layouts) > 1 else Arrays).fit(info, model, spec)

    def open(self, model: ModelInfo, spec: Spec) -> Dataset:
        places, width, group = [], len(self._keys), find_group_column(self.info, spec)

        def stored() -> Iterator[NDArray[Any]]:
            for place, arrays in self._read():
                places.append(place)
                yield from (array.astype(self._dtypes[key]) for key, array in arrays.items())

        records = ArrayFile(stored(), self._files.scratch() / "records")

        def value(at: int, row: int) -> NDArray[Any]:
            return records[row * width + at]

        def load(row: int) -> dict[str, NDArray[Any]]:
            return {key: value(at, row) for at, key in enumerate(self._keys)}

        if len(self._shapes) == 1:
            rows = {
                key: MadeRows(
                    (len(places), *records.shape(at)), self._dtypes[key], partial(value, at)
                )
                for at, key in enumerate(self._keys)
            }
            notes = self.fit(self.info, model, spec).notes
            return StackedDataset(
                rows,
                model,
                file=self._name,
                notes=notes,
                name=places.__getitem__,
                group_column=group,
            )
        index = FeedIndex()
        index.notes = self.info.notes
        for row, place in enumerate(places):
            shapes = [records.shape(row * width + at) for at in range(width)]
            index.add(self._layout(shapes, place), partial(load, row))
        return FeedDataset(index, model, group_column=group)

    def _common_keys(self) -> list[str]:
        """The keys of arrays and labels, which every record needs, and others that all have."""
        needed: dict[str, None] = {}
        common: set[str] | None = None
        for _, record in read_records(self._shards):
            needed |= {k: None for k, v in record.items() if _holds_arrays(v) or find_label([k])}
            plain = {k for k, v in record.items() if isinstance(v, str | int | float)}
            common = plain if common is None else common & plain
        return sorted({*needed, *(common or ())})

    def _read(self) -> Iterator[tuple[str, dict[str, NDArray[Any]]]]:
        for place, record in read_records(self._shards):
            where = f"{self._name}, {place}"
            yield place, {key: _as_array(record.get(key), key, where) for key in self._keys}

    def _note_type(self, key: str, array: NDArray[Any], place: str) -> None:
        known = self._dtypes.setdefault(key, array.dtype)
        if (known.kind == "U") != (array.dtype.kind == "U"):
            raise DataError(
                f'{self._name}, {place}: "{key}" is text in some records and numbers in '
                "others: write numbers without quotes"
            )
        self._dtypes[key] = np.promote_types(known, array.dtype)

    def _layout(self, shapes: list[Shape] | tuple[Shape, ...], place: str | None) -> Layout:
        pairs = zip(self._keys, shapes, strict=True)
        return Layout(
            file=self._name if place is None else f"{self._name}, {place}",
            arrays={key: describe_array(self._dtypes[key], shape) for key, shape in pairs},
        )


def _holds_words(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, str | dict) for item in value)


def _holds_arrays(value: Any) -> bool:
    """Whether a value is meant as a list of numbers, at any depth, going by its two ends."""
    for end in (0, -1) if isinstance(value, list) else ():
        leaf = value
        while isinstance(leaf, list) and leaf:
            leaf = leaf[end]
        if isinstance(leaf, int | float) or (isinstance(leaf, str) and looks_numeric(leaf)):
            return True
    return False


def _as_array(value: Any, key: str, where: str) -> NDArray[Any]:
    """Whole numbers become integers however they are spelled, so that they can feed any input."""
    if value is None:
        raise DataError(f'{where}: "{key}" is missing or null: fill it in, or remove the record')
    if isinstance(value, str) and find_label([key]):
        number = parse_number(value, None)
        value = value if number is None else number
    try:
        array = np.array(value)
    except ValueError:
        raise DataError(f'{where}: the lists of "{key}" differ in length: pad them') from None
    if is_mixed := array.dtype.kind == "U" and array.ndim > 0:
        numbers = [parse_number(cell, None) for cell in array.flat]
        if None not in numbers:  # they were only written in quotes
            array, is_mixed = np.array(numbers).reshape(array.shape), False
    if (
        array.dtype.kind == "O"
        or is_mixed
        or (array.dtype.kind == "f" and not np.isfinite(array).all())
    ):
        raise DataError(
            f'{where}: "{key}" holds something other than finite numbers '
            f"({excerpt(repr(value), 40)}): correct it, or remove the record"
        )
    if array.dtype.kind == "f" and (array == np.rint(array)).all() and (abs(array) < 2**53).all():
        return array.astype(np.int64)
    return array
