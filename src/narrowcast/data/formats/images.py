"""Image files, labelled by their folders, by a labels file or by COCO's boxes."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.array_file import ArrayFile
from narrowcast.data.batching import unfed_notes
from narrowcast.data.dataset import Dataset
from narrowcast.data.feeds import FeedDataset, FeedIndex
from narrowcast.data.files import IMAGE_SUFFIXES, File, Files
from narrowcast.data.formats.base import Fit, Format
from narrowcast.data.grouping import find_group_column, group_files, without_group
from narrowcast.data.images.coco import BOXES, find_coco, read_boxes
from narrowcast.data.images.labelling import read_images
from narrowcast.data.images.plan import PIXEL_MASK, ImagePlan, plan_images
from narrowcast.data.labels import Labels, plan_labels, unread_labels, unusable
from narrowcast.data.numpy_files import describe_array
from narrowcast.data.settings import (
    CLASS_LIST,
    PREPROCESSOR,
    as_defaults,
    choose_options,
    read_class_names,
    read_processor,
)
from narrowcast.data.stacked import LABEL_KEY, MadeRows, Rows, StackedDataset
from narrowcast.data.summary import ColumnInfo, DatasetInfo, Layout
from narrowcast.data.tables.roles import NO_COLUMN, named_label
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec
from narrowcast.spec.preprocessing import Preprocessing
from narrowcast.tasks import choose_task

if TYPE_CHECKING:
    from narrowcast.data.images.preparing import Preparer

_DECODED_AT_ONCE = 16
_BOX_COLUMN = ColumnInfo(name=BOXES, numeric=False)
_Part = tuple[np.dtype[Any], Callable[[int], tuple[int, ...]], Callable[[int], NDArray[Any]]]
"""This is an array that each image has: its type, and by row its shape and its values."""


class Images(Format):
    name = "images"

    @staticmethod
    def matches(files: Files) -> bool:
        # One image beside a table is more likely a figure than a dataset.
        return len(files.ending(*IMAGE_SUFFIXES)) > 1

    def __init__(self, files: Files) -> None:
        from narrowcast.data.images.decode import survey_images

        self._coco = find_coco(files)
        others = replace(files, all=tuple(file for file in files.all if file not in self._coco))
        self._images, self._table, notes = read_images(others)
        self._files, (self._bits, remarks) = files, survey_images(self._images)
        columns = [] if self._table is None else self._table.columns
        (classes, attachments), settings = read_class_names(files), read_processor(files)
        self.info = DatasetInfo(
            format=self.name,
            samples=len(self._images),
            has_labels=bool(self._coco or _label_column(columns, Preprocessing())),
            columns=columns,
            list_columns=[BOXES] if self._coco else [],
            has_header=True,
            attachments=[*attachments, *([PREPROCESSOR] if settings else [])],
            defaults=as_defaults({"classes": classes}, CLASS_LIST),
            image_settings=settings,
            notes=[*notes, *remarks],
        )

    @staticmethod
    def fit(info: DatasetInfo, model: ModelInfo, spec: Spec) -> Fit:
        _, labels, notes = _plan(info, model, spec)
        return Fit.labelled(info.samples, labels, notes, find_group_column(info, spec))

    def open(self, model: ModelInfo, spec: Spec) -> Dataset:
        from narrowcast.data.images.preparing import Preparer

        plan, labels, notes = _plan(self.info, model, spec)
        preparer, names = Preparer(plan), [image.name for image in self._images]
        kept = ArrayFile(self._prepare(preparer, plan), self._files.scratch() / "pixels")
        parts: dict[str, _Part] = {
            plan.input.name: (
                plan.dtype,
                lambda row: kept.shape(2 * row),
                lambda row: preparer.tensor(kept[2 * row]),
            )
        }
        if plan.mask is not None:
            parts[PIXEL_MASK] = (
                np.dtype(bool),
                lambda row: kept.shape(2 * row + 1),
                lambda row: kept[2 * row + 1],
            )
        encoded = self._encode(labels, choose_options(spec.preprocessing, self.info, model.config))
        dataset = self._as_dataset(model, parts, encoded, [*notes, *preparer.notes])
        dataset.grouping = group_files(self._table, find_group_column(self.info, spec), names)
        return dataset

    def _encode(self, labels: Labels, options: Preprocessing) -> NDArray[Any] | None:
        if labels.column is _BOX_COLUMN:
            return read_boxes(self._coco, self._images).as_labels(options.classes or ())
        if labels.column is not None and self._table is not None:
            return labels.encode(self._table.cells(labels.column.name), self._table.number)
        return None

    def _as_dataset(
        self,
        model: ModelInfo,
        parts: dict[str, _Part],
        encoded: NDArray[Any] | None,
        notes: list[str],
    ) -> FeedDataset | StackedDataset:
        names = [image.name for image in self._images]
        if any(len({*map(shape, range(len(names)))}) > 1 for _, shape, _ in parts.values()):
            return FeedDataset(_index_feeds(parts, names, encoded), model, notes=notes)
        arrays: dict[str, Rows] = {
            name: MadeRows((len(names), *shape(0)), dtype, make)
            for name, (dtype, shape, make) in parts.items()
        }
        if encoded is not None:
            arrays[LABEL_KEY] = encoded
        file = self._files.name
        return StackedDataset(arrays, model, file=file, notes=notes, name=names.__getitem__)

    def _prepare(self, preparer: "Preparer", plan: ImagePlan) -> Iterator[NDArray[Any]]:
        """Yield each image's pixels, and then its mask."""
        from narrowcast.data.images.decode import decode_image

        def prepare(file: File) -> tuple[NDArray[Any], NDArray[Any]]:
            return preparer.prepare(decode_image(file, plan.channels, self._bits), file.name)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for start in range(0, len(self._images), _DECODED_AT_ONCE):
                chunk = self._images[start : start + _DECODED_AT_ONCE]
                yield from chain.from_iterable(pool.map(prepare, chunk))


def _plan(info: DatasetInfo, model: ModelInfo, spec: Spec) -> tuple[ImagePlan, Labels, list[str]]:
    options, member = choose_options(spec.preprocessing, info, model.config), model.members[0]
    settings = info.image_settings or model.config.preprocessor
    plan = plan_images(member, spec.preprocessing if settings else options, settings)
    columns = without_group(info, spec)
    column = _label_column(columns, options)
    labels = plan_labels(column, options.classes, member)
    if BOXES in info.list_columns and (options.label_column or "").casefold() != NO_COLUMN:
        if choose_task(model).has_relative_boxes:
            labels = Labels(_BOX_COLUMN)
        elif column is None:
            labels = unusable("the unit of this model's boxes is unknown: give them in arrays")
    notes = [*plan.notes, *info.notes, *labels.notes, *unfed_notes(model, [member.name])]
    return plan, labels, notes if column else notes + unread_labels(columns, options)


def _label_column(columns: list[ColumnInfo], options: Preprocessing) -> ColumnInfo | None:
    if len(columns) == 1 and options.label_column is None:
        return columns[0]
    return named_label(columns, options)


def _index_feeds(
    parts: dict[str, _Part], names: list[str], labels: NDArray[Any] | None
) -> FeedIndex:
    """Images of different sizes cannot share a batch."""

    def label(row: int) -> dict[str, NDArray[Any]]:
        return {} if labels is None else {LABEL_KEY: labels[[row]]}

    def load(row: int) -> dict[str, NDArray[Any]]:
        return {name: make(row) for name, (_, _, make) in parts.items()} | label(row)

    index = FeedIndex()
    for row, name in enumerate(names):
        arrays = {
            key: describe_array(dtype, shape(row)) for key, (dtype, shape, _) in parts.items()
        }
        arrays |= {key: describe_array(each.dtype, each.shape) for key, each in label(row).items()}
        index.add(Layout(file=name, arrays=arrays), partial(load, row))
    return index
