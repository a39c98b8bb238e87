"""Image files, labelled by their folders or by a labels file."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.array_file import ArrayFile
from narrowcast.data.batching import unfed_notes
from narrowcast.data.dataset import Dataset
from narrowcast.data.feeds import FeedDataset, FeedIndex
from narrowcast.data.files import IMAGE_SUFFIXES, Files
from narrowcast.data.formats.base import Fit, Format
from narrowcast.data.grouping import find_group_column, group_files, without_group
from narrowcast.data.images.labelling import read_images
from narrowcast.data.images.plan import PIXEL_MASK, ImagePlan, plan_images
from narrowcast.data.images.settings import ImageSettings, read_image_settings
from narrowcast.data.labels import Labels, plan_labels, unread_labels
from narrowcast.data.numpy_files import describe_array
from narrowcast.data.settings import (
    CLASS_LIST,
    PREPROCESSOR,
    as_defaults,
    choose_options,
    read_class_names,
    read_object,
)
from narrowcast.data.stacked import LABEL_KEY, MadeRows, Rows, StackedDataset
from narrowcast.data.summary import ColumnInfo, DatasetInfo, Layout
from narrowcast.data.tables.roles import named_label
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec
from narrowcast.spec.preprocessing import Preprocessing, short_settings

_DECODED_AT_ONCE = 32


class Images(Format):
    name = "images"

    @staticmethod
    def matches(files: Files) -> bool:
        # One image beside a table is more likely a figure than a dataset.
        return len(files.ending(*IMAGE_SUFFIXES)) > 1

    def __init__(self, files: Files) -> None:
        from narrowcast.data.images.decode import survey_images

        self._images, table, notes = read_images(files)
        self._files, self._table = files, table
        self._bits, remarks = survey_images(self._images)
        columns = [] if table is None else table.columns
        classes, attachments = read_class_names(files)
        defaults = as_defaults({"classes": classes}, CLASS_LIST)
        settings = {}
        if (file := files.named(PREPROCESSOR)) is not None:
            settings = short_settings(read_object(file))
            defaults = defaults.over(read_image_settings(settings).options)
            attachments.append(PREPROCESSOR)
        self.info = DatasetInfo(
            format=self.name,
            samples=len(self._images),
            has_labels=_label_column(columns, Preprocessing()) is not None,
            columns=columns,
            has_header=True,
            attachments=attachments,
            defaults=defaults,
            image_settings=settings,
            notes=[*notes, *remarks],
        )

    @staticmethod
    def fit(info: DatasetInfo, model: ModelInfo, spec: Spec) -> Fit:
        _, labels, notes = _plan(info, model, spec)
        return Fit.labelled(info.samples, labels, notes, find_group_column(info, spec))

    def open(self, model: ModelInfo, spec: Spec) -> Dataset:
        plan, labels, notes = _plan(self.info, model, spec)
        pixels = ArrayFile(self._decode(plan), self._files.scratch() / "pixels")
        names, encoded = [image.name for image in self._images], None
        if self._table is not None and labels.column is not None:
            encoded = labels.encode(self._table.cells(labels.column.name), self._table.number)
        dataset = self._as_dataset(model, plan, pixels, encoded, notes)
        dataset.grouping = group_files(self._table, find_group_column(self.info, spec), names)
        return dataset

    def _as_dataset(
        self,
        model: ModelInfo,
        plan: ImagePlan,
        pixels: ArrayFile,
        encoded: NDArray[Any] | None,
        notes: list[str],
    ) -> FeedDataset | StackedDataset:
        names = [image.name for image in self._images]
        if plan.size is None:
            return FeedDataset(_index_feeds(pixels, plan, names, encoded), model, notes=notes)
        shape = len(pixels), *plan.shape(plan.size)
        arrays: dict[str, Rows] = {
            plan.input.name: MadeRows(shape, plan.dtype, lambda row: plan.tensor(pixels[row]))
        }
        if plan.mask is not None:
            mask = plan.pixel_mask(plan.size)
            arrays[PIXEL_MASK] = np.broadcast_to(mask, (len(pixels), *mask.shape))
        if encoded is not None:
            arrays[LABEL_KEY] = encoded
        file = self._files.name
        return StackedDataset(arrays, model, file=file, notes=notes, name=names.__getitem__)

    def _decode(self, plan: ImagePlan) -> Iterator[NDArray[Any]]:
        from narrowcast.data.images.decode import decode_image

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for start in range(0, len(self._images), _DECODED_AT_ONCE):
                chunk = self._images[start : start + _DECODED_AT_ONCE]
                yield from pool.map(partial(decode_image, plan=plan, bits=self._bits), chunk)


def _plan(info: DatasetInfo, model: ModelInfo, spec: Spec) -> tuple[ImagePlan, Labels, list[str]]:
    options, member = choose_options(spec.preprocessing, info, model.config), model.members[0]
    config = info.image_settings if PREPROCESSOR in info.attachments else model.config.preprocessor
    settings = read_image_settings(config) if config else ImageSettings(info.defaults)
    plan = plan_images(member, spec.preprocessing, settings)
    columns = without_group(info, spec)
    column = _label_column(columns, options)
    labels = plan_labels(column, options.classes, member)
    notes = [*plan.notes, *info.notes, *labels.notes, *unfed_notes(model, [member.name])]
    return plan, labels, notes if column else notes + unread_labels(columns, options)


def _label_column(columns: list[ColumnInfo], options: Preprocessing) -> ColumnInfo | None:
    if len(columns) == 1 and options.label_column is None:
        return columns[0]
    return named_label(columns, options)


def _index_feeds(
    pixels: ArrayFile, plan: ImagePlan, names: list[str], labels: NDArray[Any] | None
) -> FeedIndex:
    """Images of different sizes cannot share a batch."""

    def others(row: int) -> dict[str, NDArray[Any]]:
        height, width, _ = pixels.shape(row)
        mask = {PIXEL_MASK: plan.pixel_mask((height, width))} if plan.mask else {}
        return mask | ({} if labels is None else {LABEL_KEY: labels[[row]]})

    def load(row: int) -> dict[str, NDArray[Any]]:
        return {plan.input.name: plan.tensor(pixels[row])} | others(row)

    index = FeedIndex()
    for row, name in enumerate(names):
        height, width, _ = pixels.shape(row)
        arrays = {plan.input.name: describe_array(plan.dtype, plan.shape((height, width)))}
        arrays |= {key: describe_array(each.dtype, each.shape) for key, each in others(row).items()}
        index.add(Layout(file=name, arrays=arrays), partial(load, row))
    return index
